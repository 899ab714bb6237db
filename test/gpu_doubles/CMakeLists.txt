# The CUDA and NCCL sources, compiled for the host under ASan and UBSan, with doubles of NVIDIA's libraries.
# The linker prefers these objects to the ones with the same symbols in zrun's static libraries.

find_package(Boost CONFIG REQUIRED COMPONENTS context)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

# These two do the work of the hardware, and are far too slow when they are instrumented.
add_library(emulated_hardware OBJECT threads.cpp)
add_library(emulated_gpu OBJECT
  cublaslt.cpp cudart.cpp memory.cpp nccl.cpp streams.cpp ${zrun_cuda_host_sources} ${zrun_cuda_kernels}
  ${PROJECT_SOURCE_DIR}/comm/nccl_communicator.cpp)
file(GLOB emulator_test_sources CONFIGURE_DEPENDS *_test.cu)
add_library(emulator_cases OBJECT ${emulator_test_sources})
add_library(sanitized_cpu OBJECT ${zrun_cpu_sources})
set_source_files_properties(${zrun_cuda_kernels} ${emulator_test_sources} PROPERTIES LANGUAGE CXX)

foreach(target emulated_hardware emulated_gpu emulator_cases sanitized_cpu)
  target_include_directories(${target} BEFORE PRIVATE include)
  target_link_libraries(${target} PUBLIC zrun_core zrun_cuda_headers Boost::context)
  zrun_set_compile_options(${target})
  target_compile_options(${target} PRIVATE -fno-strict-aliasing -Wno-unknown-pragmas)
endforeach()
foreach(target emulated_gpu emulator_cases sanitized_cpu)
  target_compile_options(${target} PRIVATE -O1 -g1 -D_GLIBCXX_ASSERTIONS ${sanitizers})
endforeach()
zrun_compile_in_groups(emulated_gpu FOLDERS . ${zrun_cuda_folder})
set_source_files_properties(${zrun_cuda_kernels} PROPERTIES UNITY_GROUP kernels)
zrun_precompile_headers(emulated_gpu)
zrun_precompile_headers(sanitized_cpu)
target_precompile_headers(emulator_cases REUSE_FROM emulated_gpu)
target_link_libraries(emulator_cases PUBLIC Catch2::Catch2)

# One instruction set is enough to find a stray access, and takes a third of the time to compile.
target_link_libraries(sanitized_cpu PUBLIC DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
target_compile_definitions(sanitized_cpu PRIVATE HWY_COMPILE_ONLY_STATIC)

function(zrun_add_emulated_program name)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE emulated_hardware emulated_gpu ${ARGN})
  target_link_options(${name} PRIVATE ${sanitizers})
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)  # The product looks its libraries up by name.
endfunction()

file(GLOB gpu_test_sources CONFIGURE_DEPENDS *_test.cpp)
zrun_add_test_objects(gpu_cases ${gpu_test_sources} ${unit_sources_for_gpu})
target_link_libraries(gpu_cases PUBLIC zrun_cuda_headers)
set_source_files_properties(model_on_gpu_test.cpp ${unit_sources_for_gpu} PROPERTIES UNITY_GROUP gpu_cases)
set_target_properties(gpu_cases PROPERTIES UNITY_BUILD ${ZRUN_UNITY_BUILD} UNITY_BUILD_MODE GROUP)

zrun_add_emulated_program(emulated_tests emulator_cases gpu_cases kernel_cases sanitized_cpu)
zrun_add_emulated_program(emulated_zrun zrun_main)
zrun_add_emulated_program(emulated_time_fast_paths time_fast_paths_main zrun_comm)

# For bench/counts.py. ThreadSanitizer's instrumentation makes each access of a kernel call a hook of counts/traffic.cpp.
# ASan's would leave out a store to an address that was just read.
add_library(watched_kernels OBJECT ${zrun_cuda_kernels})
target_compile_options(watched_kernels PRIVATE -fsanitize=thread --param=tsan-instrument-func-entry-exit=0)
add_library(counted_gpu OBJECT cublaslt.cpp cudart.cpp memory.cpp streams.cpp ${zrun_cuda_host_sources})
add_executable(gpu_counts counts/gpu_counts.cpp counts/traffic.cpp)
foreach(target watched_kernels counted_gpu gpu_counts)
  target_include_directories(${target} BEFORE PRIVATE include counts/include)
  target_link_libraries(${target} PUBLIC zrun_core zrun_cuda_headers)
  zrun_set_compile_options(${target})
  target_compile_options(${target} PRIVATE -O1 -g0 -fno-strict-aliasing -Wno-unknown-pragmas)
endforeach()
zrun_compile_in_groups(watched_kernels)
zrun_compile_in_groups(counted_gpu)
target_link_libraries(gpu_counts PRIVATE emulated_hardware counted_gpu watched_kernels zrun_session)
set_target_properties(gpu_counts PROPERTIES ENABLE_EXPORTS ON)

zrun_discover_tags(emulated_tests gpu cuda EXCEPT kernels)
foreach(device cpu cuda)
  zrun_add_test(gpu/conformance_${device} cuda emulated_tests "[kernels]")
  set_tests_properties(gpu/conformance_${device} PROPERTIES ENVIRONMENT ZRUN_TEST_DEVICE=${device})
endforeach()
