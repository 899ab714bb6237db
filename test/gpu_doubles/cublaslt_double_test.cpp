// The double of cuBLASLt gives right results, and enforces each of its rules.
#include <cublasLt.h>

#include "test/gpu_doubles/cublaslt.h"
#include "test/gpu_doubles/library_rig.h"
#include "test/support/setting.h"

namespace zrun::test::libraries {
namespace {

struct Matrix {
  bool bf16 = false;
  int64_t rows = 4;
  int64_t columns = 4;
  int64_t leading = 4;
  float* data = nullptr;
};

// A valid matmul, for a test to change.
struct Matmul {
  Matmul() {
    cublasLtCreate(&handle);
    for (Matrix* matrix : {&a, &b, &c, &d}) matrix->data = gpu.put(Floats(16, 1));
  }
  ~Matmul() { cublasLtDestroy(handle); }

  cublasStatus_t choose() {
    return described([&](cublasLtMatmulDesc_t matmul, const auto& layouts) {
      cublasLtMatmulPreference_t preference = nullptr;
      cublasLtMatmulPreferenceCreate(&preference);
      cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                           &workspace_bytes, 8);
      cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                           &reductions, 4);
      for (const auto matrix :
           {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
        if (alignment != 0) cublasLtMatmulPreferenceSetAttribute(preference, matrix, &alignment, 4);
      }
      const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
          handle, matmul, layouts[0], layouts[1], layouts[2], layouts[3], preference, 1, &best, &found);
      cublasLtMatmulPreferenceDestroy(preference);
      return status;
    });
  }

  cublasStatus_t multiply() {
    return described([&](cublasLtMatmulDesc_t matmul, const auto& layouts) {
      return cublasLtMatmul(handle, matmul, &alpha, a.data, layouts[0], b.data, layouts[1], &beta, c.data,
                            layouts[c.data == d.data && c.leading == d.leading ? 3 : 2], d.data, layouts[3],
                            &best.algo, workspace, workspace_bytes, gpu.stream);
    });
  }

  Floats result() {
    choose();
    multiply();
    alpha = beta = NAN;  // The work has not run yet, and must have its own copies.
    return gpu.get(d.data, d.leading * d.columns, d.bf16);
  }

  // The descriptors end before the work runs.
  cublasStatus_t described(
      const std::function<cublasStatus_t(cublasLtMatmulDesc_t, const std::vector<cublasLtMatrixLayout_t>&)>&
          call) {
    cublasLtMatmulDesc_t matmul = nullptr;
    cublasLtMatmulDescCreate(&matmul, compute, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_TRANSA, &a_transform, 4);
    cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_TRANSB, &b_transform, 4);
    if (bias != nullptr) {
      const uint32_t epilogue = CUBLASLT_EPILOGUE_BIAS;
      cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4);
      cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<void*>(&bias), 8);
    }
    std::vector<cublasLtMatrixLayout_t> layouts;
    for (const Matrix& matrix : {a, b, c, d}) {
      cublasLtMatrixLayoutCreate(&layouts.emplace_back(), matrix.bf16 ? CUDA_R_16BF : CUDA_R_32F, matrix.rows,
                                 matrix.columns, matrix.leading);
    }
    const cublasStatus_t status = call(matmul, layouts);
    for (cublasLtMatrixLayout_t layout : layouts) cublasLtMatrixLayoutDestroy(layout);
    cublasLtMatmulDescDestroy(matmul);
    return status;
  }

  Matrix matrix(bool bf16, int64_t rows, int64_t columns, const Floats& values) {
    return {bf16, rows, columns, std::ssize(values) / columns, gpu.put(values, bf16)};
  }

  Gpu gpu;
  cublasLtHandle_t handle = nullptr;
  Matrix a, b, c, d;
  float* bias = nullptr;
  int32_t a_transform = CUBLAS_OP_N;
  int32_t b_transform = CUBLAS_OP_N;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  float alpha = 1;
  float beta = 1;
  uint32_t alignment = 2;  // 0 leaves the default.
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  float* workspace = gpu.put(Floats(256));
  uint64_t workspace_bytes = 512;
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
};

TEST_CASE("cuBLASLt's matmuls equal plain loops", "[doubles]") {
  constexpr int64_t rows = 19;
  constexpr int64_t columns = 5;
  constexpr int64_t depth = 7;
  constexpr int64_t leading = 21;
  for (int variant = 0; variant < 24; ++variant) {
    CAPTURE(variant);
    const bool a_turned = (variant & 1) != 0;
    const bool b_turned = (variant & 2) != 0;
    const bool in_place = (variant & 4) != 0;
    const bool bf16_in = variant >= 8;
    const bool bf16_out = variant >= 16;
    const Floats a = pattern(leading * (a_turned ? rows : depth), 1);
    const Floats b = pattern(leading * (b_turned ? depth : columns), 2);
    const Floats c = pattern(leading * columns, 3);
    Floats want = c;
    for (int64_t index = 0; index < rows * columns; ++index) {
      const int64_t i = index % rows;
      const int64_t j = index / rows;
      float sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += a[a_turned ? k + (i * leading) : i + (k * leading)] *
               b[b_turned ? j + (k * leading) : k + (j * leading)];
      }
      want[i + (j * leading)] = (2 * sum) - c[i + (j * leading)];
    }
    Matmul m;
    m.a = a_turned ? m.matrix(bf16_in, depth, rows, a) : m.matrix(bf16_in, rows, depth, a);
    m.b = b_turned ? m.matrix(bf16_in, columns, depth, b) : m.matrix(bf16_in, depth, columns, b);
    m.c = m.matrix(bf16_out, rows, columns, c);
    m.d = in_place ? m.c : m.matrix(bf16_out, rows, columns, c);
    m.a_transform = a_turned ? CUBLAS_OP_T : CUBLAS_OP_N;
    m.b_transform = b_turned ? CUBLAS_OP_T : CUBLAS_OP_N;
    m.alpha = 2;
    m.beta = -1;
    CHECK(m.result() == want);
  }
}

TEST_CASE("cuBLASLt's bias has an element for each row of D", "[doubles]") {
  Matmul m;
  m.bias = m.gpu.put({10, 20, 30, 40});
  const Floats result = m.result();
  CHECK(Floats(result.end() - 4, result.end()) == Floats{15, 25, 35, 45});
}

TEST_CASE("cuBLASLt ignores C if beta is 0, and spoils its workspace", "[doubles]") {
  Matmul m;
  m.c.data = m.gpu.put(Floats(16, NAN));
  m.beta = 0;
  const int64_t calls = emulated::heuristic_calls();
  CHECK(m.result() == Floats(16, 4));
  CHECK(emulated::heuristic_calls() == calls + 1);
  CHECK(all_nan(m.gpu.get(m.workspace, 128)));
  CHECK(m.gpu.get(m.workspace + 128, 128) == Floats(128));
}

TEST_CASE("cuBLASLt rounds wherever it has been allowed to", "[doubles]") {
  for (const bool tf32 : {false, true}) {
    Matmul m;
    m.a.data = m.gpu.put(Floats(16, 1 + 0x3p-12F));
    m.compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    CHECK(m.result()[0] == 5 + (tf32 ? 0x4p-10F : 0x3p-10F));
  }
  for (const auto scheme : {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, CUBLASLT_REDUCTION_SCHEME_INPLACE,
                            CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE}) {
    Matmul m;
    m.a = m.matrix(true, 1, 8, {256, 1, -256, 0, 0, 0, 0, 0});
    m.b = m.matrix(true, 8, 1, Floats(8, 1));
    m.c = m.d = m.matrix(true, 1, 1, {0});
    m.reductions = scheme;
    CHECK(m.result()[0] == (scheme == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE ? 1 : 0));
  }
}

TEST_CASE("cuBLASLt answers what it can notice with a status", "[doubles]") {
  const auto status = [](void (*change)(Matmul&)) {
    Matmul m;
    change(m);
    return m.choose();
  };
  CHECK(status([](Matmul& m) { m.b.rows = 3; }) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(status([](Matmul& m) { m.c.columns = 3; }) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(status([](Matmul& m) { m.a.leading = 3; }) == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(status([](Matmul& m) { m.c.leading = 0; }) == CUBLAS_STATUS_SUCCESS);
  CHECK(status([](Matmul& m) { m.a.bf16 = true; }) == CUBLAS_STATUS_NOT_SUPPORTED);
  CHECK(status([](Matmul& m) { m.c.bf16 = m.d.bf16 = true; }) == CUBLAS_STATUS_NOT_SUPPORTED);
  CHECK(status([](Matmul& m) { m.a.bf16 = m.b.bf16 = m.d.bf16 = true; }) == CUBLAS_STATUS_NOT_SUPPORTED);
  Matmul m;
  m.choose();
  --m.workspace_bytes;
  CHECK(m.multiply() == CUBLAS_STATUS_INVALID_VALUE);
  CHECK(m.described([](cublasLtMatmulDesc_t matmul, const auto&) {
    const int64_t too_wide = CUBLAS_OP_T;
    return cublasLtMatmulDescSetAttribute(matmul, CUBLASLT_MATMUL_DESC_TRANSA, &too_wide, sizeof too_wide);
  }) == CUBLAS_STATUS_INVALID_VALUE);
  m.a.bf16 = m.b.bf16 = true;
  m.compute = CUBLAS_COMPUTE_32F_FAST_TF32;
  CHECK(m.choose() == CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_CASE("what cuBLASLt cannot notice is a violation", "[doubles]") {
  const Setting gpus("EMULATED_GPUS", "2");
  const auto check_refuses = [](const char* words, void (*change)(Matmul&)) {
    check_dies(words, [change] {
      Matmul m;
      change(m);
      if (m.found == 0) m.choose();
      m.multiply();
    });
  };
  check_refuses("B is not inside", [](Matmul& m) { m.b.leading = 5; });
  check_refuses("workspace is not inside", [](Matmul& m) { m.workspace_bytes = 2048; });
  check_refuses("workspace is not aligned", [](Matmul& m) { m.workspace += 32; });
  check_refuses("A overlaps the workspace", [](Matmul& m) { m.a.data = m.workspace; });
  check_refuses("A is less aligned", [](Matmul& m) { m.alignment = 0; });
  check_refuses("D is less aligned", [](Matmul& m) {
    m.alignment = 16;
    m.d.data = m.workspace + 129;
  });
  check_refuses("bias is not inside", [](Matmul& m) { m.bias = m.gpu.put(Floats(3)); });
  check_refuses("bias is less aligned", [](Matmul& m) {
    m.bias = m.gpu.put(Floats(8));
    m.choose();
    ++m.bias;
  });
  check_refuses("B overlaps D", [](Matmul& m) { m.b = m.d; });
  check_refuses("C overlaps D", [](Matmul& m) {
    m.c.data = m.workspace + 128;
    m.d.data = m.c.data + 15;
  });
  check_refuses("two layouts", [](Matmul& m) { m.c = {.leading = 0, .data = m.d.data}; });
  check_refuses("did not name this algorithm", [](Matmul& m) {
    m.choose();
    m.a_transform = CUBLAS_OP_T;
  });
  check_refuses("another GPU", [](Matmul&) { cudaSetDevice(1); });
  check_refuses("lacks this compute type", [](Matmul& m) { m.compute = CUBLAS_COMPUTE_16F; });

  Matmul interleaved;
  interleaved.a = interleaved.matrix(false, 4, 4, Floats(36, 1));
  interleaved.d = interleaved.a;
  interleaved.a.data += 4;
  CHECK(interleaved.result()[0] == 5);
}

TEST_CASE("cuBLASLt's faults", "[doubles]") {
  const Setting wrong("EMULATED_FAULT", "matmul");
  Matmul m;
  CHECK(m.result()[0] != 5);
  const Setting none("EMULATED_FAULT", "no_algorithm");
  m.choose();
  CHECK(m.found == 0);
}

}  // namespace
}  // namespace zrun::test::libraries
