find_package(Catch2 3 CONFIG REQUIRED)
set(ZRUN_TEST_PYTHON "" CACHE FILEPATH "A Python with pytest, PyTorch and transformers, for the tests of the programs")

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

zrun_share_headers(zrun_test_headers
  HEADERS random google/protobuf/message.h catch2/catch_test_macros.hpp catch2/generators/catch_generators.hpp
  LIBRARIES protobuf::libprotobuf Catch2::Catch2)

# Optimising the cases takes longer than running them.
target_compile_options(zrun_test_headers PRIVATE -O0)

# Test cases, for the programs that link them.
function(zrun_add_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC zrun_api zrun_commands yaml-cpp::yaml-cpp Catch2::Catch2WithMain)
  target_compile_definitions(${name} PRIVATE ZRUN_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_precompile_headers(${name} REUSE_FROM zrun_test_headers)
  target_compile_options(${name} PRIVATE -O0)
  zrun_set_compile_options(${name})
endfunction()

function(zrun_add_test name label)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 900)
endfunction()

# Adds the test FOLDER/TAG for each Catch2 tag in the program, except the tags in EXCEPT.
function(zrun_discover_tags program folder label)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" EXCEPT)
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${program}_tags.cmake)
  file(GENERATE OUTPUT ${script} CONTENT "include(\"${CMAKE_CURRENT_FUNCTION_LIST_DIR}/list_catch2_tests.cmake\")
zrun_add_test_per_tag(\"$<TARGET_FILE:${program}>\" ${folder} ${label} ${arg_EXCEPT})\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script})
endfunction()

# Every file in unit/ is part of unit_tests, except those that need the emulated GPU.
file(GLOB unit_sources CONFIGURE_DEPENDS unit/*.cpp)
file(GLOB unit_sources_for_gpu CONFIGURE_DEPENDS unit/cuda_*.cpp unit/nccl_*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS unit/conformance_*.cpp unit/kernels_*.cpp)
list(REMOVE_ITEM unit_sources ${unit_sources_for_gpu} ${kernel_sources})

# The kernels' tests are optimised, because they run five times and on much data.
zrun_add_test_objects(kernel_cases ${kernel_sources})
target_compile_options(kernel_cases PRIVATE -O2)
set_target_properties(kernel_cases PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
zrun_compile_in_groups(kernel_cases FOLDERS unit)

zrun_add_test_objects(unit_cases ${unit_sources})
target_link_libraries(unit_cases PUBLIC Boost::headers hwy::hwy PkgConfig::lz4)
zrun_compile_in_groups(unit_cases FOLDERS unit)
add_executable(unit_tests)
target_link_libraries(unit_tests PRIVATE kernel_cases unit_cases)
zrun_discover_tags(unit_tests unit unit)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  foreach(instructions AVX2 SSE41)
    zrun_add_test(unit/kernels_${instructions} unit unit_tests "[kernels]")
    set_tests_properties(unit/kernels_${instructions} PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=${instructions})
  endforeach()
endif()

add_executable(render_template drivers/render_template.cpp)
target_link_libraries(render_template PRIVATE zrun_data)
target_precompile_headers(render_template REUSE_FROM zrun_common_headers)
zrun_set_compile_options(render_template)

add_executable(decode_tokens drivers/decode_tokens.cpp)
target_link_libraries(decode_tokens PRIVATE zrun_data)
target_precompile_headers(decode_tokens REUSE_FROM zrun_common_headers)
zrun_set_compile_options(decode_tokens)

add_executable(key_tables drivers/key_tables.cpp)
target_link_libraries(key_tables PRIVATE zrun_config)
target_compile_options(key_tables PRIVATE -O0)
zrun_set_compile_options(key_tables)
add_custom_target(update_key_tables COMMAND key_tables ${PROJECT_SOURCE_DIR}/docs/configuration.md)

zrun_add_test_objects(use_model_main drivers/use_model.cpp)
add_executable(use_model)
target_link_libraries(use_model PRIVATE use_model_main)

add_executable(upload_host drivers/upload_host.cpp)
target_link_libraries(upload_host PRIVATE zrun::hub nlohmann_json::nlohmann_json Threads::Threads)
target_compile_options(upload_host PRIVATE -O0)
zrun_set_compile_options(upload_host)

if(ZRUN_NCCL_FOUND)
  add_subdirectory(gpu_doubles)
endif()
if(ZRUN_TEST_PYTHON)
  add_subdirectory(programs)
endif()

if(NOT ZRUN_WITH_MPI)
  return()
endif()

foreach(ranks 1 2 5)
  zrun_add_test(mpi/${ranks}_ranks mpi
    ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} $<TARGET_FILE:unit_tests> "[mpi]")
endforeach()

add_executable(mpi_host drivers/mpi_host.cpp)
target_link_libraries(mpi_host PRIVATE zrun_api MPI::MPI_CXX)
zrun_set_compile_options(mpi_host)
target_compile_options(mpi_host PRIVATE -O0)
