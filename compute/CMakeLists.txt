zrun_add_folder(compute
  SOURCES arena.cpp cpu/activation.cpp cpu/attention.cpp cpu/cpu_device.cpp cpu/cpu_stream.cpp cpu/loss.cpp
          cpu/matmul.cpp cpu/movement.cpp cpu/norm.cpp cpu/optimizer.cpp cpu/reduction.cpp cpu/workers.cpp
  USES core
  PRIVATE DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)

# Kernels are built for AVX-512, AVX2 and the baseline (NEON on Arm). The other targets would only add build time.
set(zrun_simd_definitions
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE)")
target_compile_definitions(zrun_compute PRIVATE ${zrun_simd_definitions})
