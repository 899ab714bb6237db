set(cpu_sources activation.cpp attention.cpp cpu_device.cpp loss.cpp matmul.cpp movement.cpp norm.cpp
                optimizer.cpp reduction.cpp workers.cpp)
list(TRANSFORM cpu_sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/cpu/)
set(zrun_cpu_sources ${cpu_sources} PARENT_SCOPE)

zrun_add_folder(compute OWN_HEADERS
  SOURCES arena.cpp ${cpu_sources}
          check/cases.cpp check/conformance.cpp check/full_size.cpp check/plain_device.cpp check/fast_kernel_cases.cpp
          check/epilogue_cases.cpp check/rates.cpp
  USES core
  PRIVATE DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
target_compile_definitions(zrun_compute PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${zrun_simd_definitions}>)

if(ZRUN_CUDA_FOUND)
  zrun_add_cuda_back_end(zrun_compute)
else()
  target_sources(zrun_compute PRIVATE cuda/no_cuda.cpp)
endif()

# Highway includes each CPU kernel's file once for each instruction set, so those stay alone.
zrun_compile_in_groups(zrun_compute FOLDERS check cuda)
