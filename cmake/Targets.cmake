# Kernels are built for AVX-512, AVX2 and the baseline (NEON on Arm). The other targets would only add build time.
set(zrun_simd_definitions
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")

function(zrun_set_compile_options target)
  # Contraction is off so that a loop's vector body and its scalar tail round alike.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers;-ffp-contract=off;-fno-math-errno>")
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${ZRUN_WARNINGS_AS_ERRORS})
endfunction()

# Parsing these again for each file would take half of the build. A target with flags of its own needs its own copy.
function(zrun_precompile_headers target)
  foreach(header algorithm array chrono cmath functional map memory mutex numeric optional span string thread variant
                 vector fmt/format.h ${ARGN})
    target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
  endforeach()
endfunction()

function(zrun_share_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LIBRARIES")
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/empty.cpp CONTENT "")
  add_library(${name} OBJECT ${PROJECT_BINARY_DIR}/generated/empty.cpp)
  target_link_libraries(${name} PRIVATE fmt::fmt nlohmann_json::nlohmann_json Threads::Threads ${arg_LIBRARIES})
  zrun_set_compile_options(${name})
  zrun_precompile_headers(${name} condition_variable deque filesystem future ranges set nlohmann/json.hpp ${arg_HEADERS})
endfunction()

zrun_share_headers(zrun_common_headers)
zrun_share_headers(zrun_protobuf_headers
  HEADERS random google/protobuf/extension_set.h google/protobuf/message_lite.h google/protobuf/repeated_field.h
  LIBRARIES protobuf::libprotobuf)

# With ZRUN_UNITY_BUILD, compiles the target's sources in FOLDERS about ten at a time, because most of a file's time goes
# into templates that its neighbours instantiate too. The groups depend only on the files on disk, so no other build
# option can cause a new clash of names.
function(zrun_compile_in_groups target)
  if(NOT ZRUN_UNITY_BUILD)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;EXCEPT")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # That warning is meant for headers, and g++ treats the sources that a unity file includes as headers.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
  list(TRANSFORM arg_EXCEPT PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  foreach(folder IN LISTS arg_FOLDERS)
    cmake_path(ABSOLUTE_PATH folder NORMALIZE)
    file(GLOB sources ${folder}/*.cpp)
    list(TRANSFORM sources REPLACE "//" "/")
    list(REMOVE_ITEM sources ${arg_EXCEPT} "")
    list(LENGTH sources count)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE name)
    string(MAKE_C_IDENTIFIER ${name} name)
    set(index 0)
    foreach(source IN LISTS sources)
      math(EXPR group "${index} * ((${count} + 11) / 12) / ${count}")
      math(EXPR index "${index} + 1")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name}${group})
    endforeach()
  endforeach()
endfunction()

# For code outside the hot paths, where more optimisation would only make the build longer.
function(zrun_optimize_lightly target)
  target_compile_options(${target} PRIVATE $<$<OR:$<CONFIG:Release>,$<CONFIG:>>:-O1>)
endfunction()

# No code that uses protobuf is on a hot path, and a precompiled header works at one optimisation level only.
zrun_optimize_lightly(zrun_protobuf_headers)
function(zrun_reuse_protobuf_headers target)
  target_precompile_headers(${target} REUSE_FROM zrun_protobuf_headers)
  zrun_optimize_lightly(${target})
endfunction()

# Declares the library zrun_NAME. USES lists the other libraries whose headers it may include. .ci/dependencies.py reads
# that list from the text of the call, so write the names out, without variables.
function(zrun_add_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "OWN_HEADERS" "" "SOURCES;USES;PUBLIC;PRIVATE")
  list(TRANSFORM arg_USES PREPEND zrun_)
  add_library(zrun_${name} STATIC ${arg_SOURCES})
  target_include_directories(zrun_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(zrun_${name} PUBLIC ${arg_USES} ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  zrun_set_compile_options(zrun_${name})
  if(arg_OWN_HEADERS)
    zrun_precompile_headers(zrun_${name})
  elseif(zrun_proto IN_LIST arg_USES OR zrun_hub_upload IN_LIST arg_USES)
    zrun_reuse_protobuf_headers(zrun_${name})
  else()
    target_precompile_headers(zrun_${name} REUSE_FROM zrun_common_headers)
  endif()
endfunction()

# Builds everything that `cmake --install` copies, without the tests and examples.
add_custom_target(zrun_installable)

function(zrun_install kind name)
  if(ZRUN_INSTALL)
    install(${ARGV})
    if(kind STREQUAL TARGETS)
      add_dependencies(zrun_installable ${name})
    endif()
  endif()
endfunction()

# Declares libzrun_NAME.so, which is loaded on demand; core/shared_library.h finds it.
function(zrun_add_module name)
  add_library(zrun_${name} MODULE ${ARGN})
  target_include_directories(zrun_${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(zrun_${name} PRIVATE fmt::fmt Threads::Threads)
  target_link_options(zrun_${name} PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/module_symbols.map)
  # A missing symbol would otherwise show only at its first call. Clang leaves its sanitizers' symbols undefined.
  target_link_options(zrun_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:LINKER:--no-undefined>)
  set_target_properties(zrun_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  zrun_set_compile_options(zrun_${name})
  zrun_install(TARGETS zrun_${name} LIBRARY DESTINATION lib)
endfunction()
