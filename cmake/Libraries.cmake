# zrun::zrun and zrun::hub: shared libraries of the folders' objects, which show only what include/zrun declares.

include(CMakePackageConfigHelpers)

# `folders` are the ones that define the public functions.
function(zrun_add_library name file folders)
  set(target zrun_shared_${name})
  set(symbols ${PROJECT_SOURCE_DIR}/cmake/public_symbols.map)
  list(TRANSFORM folders PREPEND zrun_)
  list(TRANSFORM folders REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_library(${target} SHARED ${objects})
  add_library(zrun::${name} ALIAS ${target})
  target_link_libraries(${target} PRIVATE ${folders})
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
  target_compile_features(${target} INTERFACE cxx_std_20)
  # It is never unloaded, because libcurl, OpenSSL and MPI may call into it or its dependencies at exit.
  target_link_options(${target} PRIVATE
    LINKER:--version-script=${symbols},--undefined-version,--as-needed,--gc-sections,-z,nodelete)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} EXPORT_NAME ${name} LINKER_LANGUAGE CXX LINK_DEPENDS ${symbols}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  zrun_install(TARGETS ${target} EXPORT zrun LIBRARY DESTINATION lib)
endfunction()

zrun_add_library(hub zrun_hub hub_upload)
if(ZRUN_UPLOADER_ONLY)
  zrun_install(FILES include/zrun/error.h include/zrun/upload.h DESTINATION include/zrun)
else()
  zrun_add_library(zrun zrun "api;hub_upload")
  zrun_install(DIRECTORY include/zrun DESTINATION include)
endif()

# Options are plain structs, so a new minor version keeps the sources working but not the binaries.
write_basic_package_version_file(zrunConfigVersion.cmake COMPATIBILITY SameMajorVersion)
zrun_install(EXPORT zrun NAMESPACE zrun:: FILE zrunTargets.cmake DESTINATION lib/cmake/zrun)
zrun_install(FILES cmake/zrunConfig.cmake ${PROJECT_BINARY_DIR}/zrunConfigVersion.cmake DESTINATION lib/cmake/zrun)
zrun_install(FILES LICENSE DESTINATION share/licenses/zrun)
