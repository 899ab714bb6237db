zrun_add_folder(compute
  SOURCES arena.cpp cpu/activation.cpp cpu/attention.cpp cpu/cpu_device.cpp cpu/cpu_stream.cpp cpu/loss.cpp
          cpu/matmul.cpp cpu/movement.cpp cpu/norm.cpp cpu/optimizer.cpp cpu/reduction.cpp cpu/workers.cpp
  USES core
  PRIVATE DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
target_compile_definitions(zrun_compute PRIVATE ${zrun_simd_definitions})
