# The GPU path alone, for a machine with no package registry. ./run builds and starts it.
cmake_minimum_required(VERSION 3.25)
project(zrun_gpu_bench LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)

set(ZRUN_WITH_CUDA ON CACHE STRING "" FORCE)
include(${root}cmake/Cuda.cmake)
find_package(Threads REQUIRED)
find_path(FMT_INCLUDE fmt/format.h HINTS ${FMT_ROOT} PATH_SUFFIXES include)
if(NOT FMT_INCLUDE)
  message(FATAL_ERROR "No fmt headers. Pass -DFMT_ROOT=FOLDER, where FOLDER/include/fmt/format.h is.")
endif()
# Through a folder of its own, because its neighbours may be other versions of CUDA's or NCCL's headers.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include)
file(CREATE_LINK ${FMT_INCLUDE}/fmt ${PROJECT_BINARY_DIR}/include/fmt SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${root} ${root}compute/check/*.cpp ${root}model/*.cpp ${root}sharding/*.cpp)
list(REMOVE_ITEM sources model/hf_config.cpp)
list(APPEND sources
  comm/single_rank.cpp comm/thread_communicator.cpp compute/arena.cpp core/numbers.cpp core/quantities.cpp
  core/shared_library.cpp runtime/hardware/collective_check.cpp runtime/hardware/examination.cpp
  runtime/hardware/kernel_check.cpp runtime/job.cpp runtime/replica.cpp)
if(ZRUN_NCCL_FOUND)
  list(APPEND sources comm/nccl_communicator.cpp)
else()
  list(APPEND sources comm/no_nccl.cpp)
endif()
list(TRANSFORM sources PREPEND ${root})

add_executable(gpu_bench main.cpp ${sources})
target_include_directories(gpu_bench PRIVATE ${root} ${root}include ${PROJECT_BINARY_DIR}/include)
target_compile_definitions(gpu_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:FMT_HEADER_ONLY>)  # nvcc fails on those parts.
target_compile_options(gpu_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
target_link_libraries(gpu_bench PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
zrun_add_cuda_back_end(gpu_bench)

# These folders compile as one file each, as in the main build, which is several times quicker.
set_target_properties(gpu_bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(gpu_bench PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>)
foreach(folder comm compute/check compute/cuda core model runtime runtime/hardware sharding)
  file(GLOB members ${root}${folder}/*.cpp)
  string(MAKE_C_IDENTIFIER ${folder} group)
  set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${group})
endforeach()
