find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind 2.4 CONFIG REQUIRED)

nanobind_add_module(zrun_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN zrun
  hosted_communicator.cpp module.cpp optimizer_binding.cpp upload_binding.cpp)
target_link_libraries(zrun_python PRIVATE zrun_api)
# PyTorch brings its own oneDNN and protobuf, so nothing but the module's entry may be seen from outside.
target_link_options(zrun_python PRIVATE LINKER:--exclude-libs,ALL)
zrun_set_compile_options(zrun_python)
zrun_compile_in_groups(zrun_python FOLDERS .)
if(ZRUN_BUILD_PROGRAMS)
  add_dependencies(programs zrun_python)
endif()

# The build folder holds a package that can be imported as it is.
set(package ${CMAKE_CURRENT_BINARY_DIR}/zrun)
set_target_properties(zrun_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH_USE_LINK_PATH ON)
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/zrun zrun/*.py zrun/*.pyi zrun/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/zrun/${file} ${package}/${file} SYMBOLIC)
  install(FILES zrun/${file} DESTINATION zrun COMPONENT python EXCLUDE_FROM_ALL)
endforeach()
install(TARGETS zrun_python LIBRARY DESTINATION zrun COMPONENT python EXCLUDE_FROM_ALL)
