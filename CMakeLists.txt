cmake_minimum_required(VERSION 3.25)
project(zrun VERSION 0.1.0 LANGUAGES CXX)

option(ZRUN_WITH_MPI "Run on several ranks through MPI" ON)
option(ZRUN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ZRUN_BUILD_EXAMPLES "Build the examples" ${ZRUN_BUILD_TESTS})
option(ZRUN_WITH_PYTHON "Build the Python package" OFF)
option(ZRUN_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# The programs, the shared libraries and the Python module are made of the same objects. As a flag, because CMake's own
# property would compile programs with -fPIE, and they could not share the precompiled headers.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-fno-semantic-interposition>"
                    $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>)

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

foreach(folder core proto compute comm sharding model data checkpoint hub_upload runtime cli)
  add_subdirectory(${folder})
endforeach()

if(ZRUN_WITH_PYTHON)
  add_subdirectory(python)
endif()
if(ZRUN_BUILD_EXAMPLES OR ZRUN_BUILD_TESTS)
  add_subdirectory(examples)
endif()
if(ZRUN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(test)
endif()
