# Finds the CUDA toolkit, and defines zrun_cuda_headers and zrun_add_cuda_back_end().

set(ZRUN_WITH_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO for whether nvcc is found")
set(ZRUN_CUDA_ARCHITECTURES "80;89;90;100;120" CACHE STRING "The GPUs to compile for; others use the driver's compiler")

set(zrun_cuda_folder ${CMAKE_CURRENT_LIST_DIR}/../compute/cuda)
cmake_path(NORMAL_PATH zrun_cuda_folder)
set(zrun_cuda_host_sources context.cpp cuda_device.cpp event_timer.cpp matmul.cpp staging.cpp survey.cpp)
set(zrun_cuda_kernels column_sums.cu cross_entropy.cu elementwise.cu flash_attention.cu norm.cu optimizer.cu plain_kernels.cu
  rope.cu row_kernels.cu)
list(TRANSFORM zrun_cuda_host_sources PREPEND ${zrun_cuda_folder}/)
list(TRANSFORM zrun_cuda_kernels PREPEND ${zrun_cuda_folder}/)
set(zrun_keep_resource_report ${CMAKE_CURRENT_LIST_DIR}/keep_resource_report.sh)

set(ZRUN_CUDA_FOUND OFF)
set(ZRUN_NCCL_FOUND OFF)
if(NOT ZRUN_WITH_CUDA)
  return()
endif()
find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ${CUDAToolkit_ROOT}/bin PATHS /usr/local/cuda/bin)
if(NOT CMAKE_CUDA_COMPILER AND ZRUN_WITH_CUDA STREQUAL AUTO)
  message(STATUS "No nvcc: building without CUDA")
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

if(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
set(ZRUN_CUDA_FOUND ON)

set(cuda_roots ${CUDAToolkit_ROOT} ${CUDAToolkit_BIN_DIR}/.. ${CUDAToolkit_TARGET_DIR} ${CUDAToolkit_TARGET_DIR}/../..)
set(roots HINTS ${NCCL_ROOT} ${CUBLAS_ROOT} ${cuda_roots})
find_path(ZRUN_CUBLASLT_INCLUDE cublasLt.h ${roots} PATH_SUFFIXES include REQUIRED)
find_library(ZRUN_CUBLASLT_LIBRARY libcublasLt.so.${CUDAToolkit_VERSION_MAJOR} ${roots} PATH_SUFFIXES lib lib64 REQUIRED)
find_path(ZRUN_NCCL_INCLUDE nccl.h ${roots} PATH_SUFFIXES include)
find_library(ZRUN_NCCL_LIBRARY libnccl.so.2 ${roots} PATH_SUFFIXES lib lib64)

# Neither library is linked: each is loaded when a GPU first needs it.
add_library(zrun_cuda_headers INTERFACE)
target_include_directories(zrun_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${ZRUN_CUBLASLT_INCLUDE})
target_compile_definitions(zrun_cuda_headers INTERFACE ZRUN_CUBLASLT_FILE="${ZRUN_CUBLASLT_LIBRARY}")
if(ZRUN_NCCL_INCLUDE AND ZRUN_NCCL_LIBRARY)
  set(ZRUN_NCCL_FOUND ON)
  # After all other folders, because it may be a whole prefix with its own copies of other libraries' headers.
  target_compile_options(zrun_cuda_headers INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-idirafter${ZRUN_NCCL_INCLUDE}>)
  target_compile_definitions(zrun_cuda_headers INTERFACE ZRUN_NCCL_FILE="${ZRUN_NCCL_LIBRARY}")
else()
  message(WARNING "No NCCL: zrun will train on one GPU only. Set NCCL_ROOT to the folder with include/nccl.h.")
endif()

function(zrun_add_cuda_back_end target)
  # The kernels use nothing newer than sm_80, so one pass of the front end serves every GPU.
  set(codes ${ZRUN_CUDA_ARCHITECTURES})
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    list(REMOVE_ITEM codes 100 120)
  endif()
  list(TRANSFORM codes PREPEND sm_)
  list(JOIN codes "," codes)
  # Contraction is off, as on the CPU, so that the source alone says how each result is rounded.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--gpu-architecture=compute_80;\
--gpu-code=${codes},compute_80;--expt-relaxed-constexpr;--fmad=false;--resource-usage>")
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know nvcc's flag for C++20.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()
  target_sources(${target} PRIVATE ${zrun_cuda_host_sources} ${zrun_cuda_kernels})
  target_link_libraries(${target} PRIVATE zrun_cuda_headers CUDA::cudart_static)
  set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER ${zrun_keep_resource_report})
endfunction()
