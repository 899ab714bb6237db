// The double of cuBLASLt, for single column-major matmuls of f32 and bf16. What the library is documented to
// refuse gets its status; what it cannot notice, and what lies outside this subset, is a violation.
#include "test/gpu_doubles/cublaslt.h"

#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "test/gpu_doubles/cublaslt_matmul.h"
#include "test/gpu_doubles/machine.h"
#include "test/gpu_doubles/mix.h"
#include "test/gpu_doubles/observer.h"
#include "test/gpu_doubles/streams.h"

// NOLINTNEXTLINE(readability-identifier-naming)
struct cublasLtContext {
  int gpu = 0;
};

namespace zrun::emulated {
namespace {

std::atomic<int64_t> heuristics = 0;

struct Layout {
  cudaDataType type = CUDA_R_32F;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t leading = 0;

  bool operator==(const Layout&) const = default;
  int64_t element_bytes() const { return type == CUDA_R_16BF ? 2 : 4; }
};

struct Description {
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  cudaDataType scale = CUDA_R_32F;
  std::array<int32_t, 2> transforms{CUBLAS_OP_N, CUBLAS_OP_N};
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;  // It has D's type, and an element for each of D's rows.

  bool has_bias() const { return epilogue == CUBLASLT_EPILOGUE_BIAS; }
  uint32_t bias_alignment_bytes() const {
    return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(bias) | 256U);
  }
};

struct Preference {
  uint64_t workspace_bytes = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<uint32_t, 4> alignment_bytes{256, 256, 256, 256};
};

// The most demanding one that the preference allows.
struct Algorithm {
  uint64_t problem = 0;
  Preference preference;
  uint32_t bias_alignment_bytes = 0;  // The heuristic reads it off the bias's address.
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

// Descriptors are on the heap, where ASan sees a use after their end.
template <class Object, class Handle>
Object& behind(Handle handle) {
  if (handle == nullptr) violation("cuBLASLt was given a null descriptor");
  return *reinterpret_cast<Object*>(handle);
}

template <class Handle, class Object>
cublasStatus_t create(Handle* handle, const Object& object) {
  *handle = reinterpret_cast<Handle>(new Object(object));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Object, class Handle>
cublasStatus_t destroy(Handle handle) {
  delete reinterpret_cast<Object*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Value>
cublasStatus_t assign(Value& attribute, const void* value, size_t bytes) {
  if (value == nullptr || bytes != sizeof(Value)) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Problem {
  Problem(cublasLtMatmulDesc_t matmul, const std::array<cublasLtMatrixLayout_t, 4>& matrices)
      : description(behind<Description>(matmul)) {
    std::ranges::transform(matrices, layouts.begin(), behind<Layout, cublasLtMatrixLayout_t>);
  }

  bool transposed(size_t matrix) const { return matrix < 2 && description.transforms[matrix] == CUBLAS_OP_T; }
  int64_t rows(size_t matrix) const {
    return transposed(matrix) ? layouts[matrix].columns : layouts[matrix].rows;
  }
  int64_t columns(size_t matrix) const {
    return transposed(matrix) ? layouts[matrix].rows : layouts[matrix].columns;
  }

  cublasStatus_t status() const {
    const auto& [a, b, c, d] = layouts;
    for (const int32_t transform : description.transforms) {
      if (transform != CUBLAS_OP_N && transform != CUBLAS_OP_T) {
        violation("the double of cuBLASLt lacks this transform");
      }
    }
    if (description.epilogue != CUBLASLT_EPILOGUE_DEFAULT && !description.has_bias()) {
      violation("the double of cuBLASLt lacks this epilogue");
    }
    const bool shapes_fit = rows(0) == d.rows && columns(0) == rows(1) && columns(1) == d.columns &&
                            c.rows == d.rows && c.columns == d.columns;
    // C alone may repeat one column.
    const bool columns_apart = a.leading >= a.rows && b.leading >= b.rows && d.leading >= d.rows &&
                               (c.leading >= c.rows || c.leading == 0);
    if (!shapes_fit || !columns_apart) return CUBLAS_STATUS_INVALID_VALUE;
    const bool types_fit =
        description.scale == CUDA_R_32F && a.type == b.type && c.type == d.type &&
        (a.type == CUDA_R_16BF ? description.compute == CUBLAS_COMPUTE_32F : d.type == CUDA_R_32F);
    if (!types_fit) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (d.rows == 0 || d.columns == 0 || columns(0) == 0) {
      violation("the double of cuBLASLt lacks empty matmuls");
    }
    return CUBLAS_STATUS_SUCCESS;
  }

  uint64_t digest() const {
    uint64_t sum = mix(mix(description.compute, description.transforms[0]), description.transforms[1]);
    sum = mix(sum, description.epilogue);
    for (const Layout& layout : layouts) {
      sum = mix(mix(mix(mix(sum, layout.type), layout.rows), layout.columns), layout.leading);
    }
    return sum;
  }

  Description description;
  std::array<Layout, 4> layouts;  // Of A, B, C and D.
};

// The bytes of a matrix or of the workspace: `runs` of `run_bytes` each.
struct Region {
  const void* first = nullptr;
  size_t run_bytes = 0;
  size_t step_bytes = 0;
  size_t runs = 1;

  uintptr_t start(size_t run) const { return reinterpret_cast<uintptr_t>(first) + (run * step_bytes); }
  size_t extent_bytes() const { return ((runs - 1) * step_bytes) + run_bytes; }

  // Blocks of one larger matrix interleave, and share no byte.
  bool overlaps(const Region& other) const {
    if (start(0) + extent_bytes() <= other.start(0) || other.start(0) + other.extent_bytes() <= start(0)) {
      return false;
    }
    for (size_t mine = 0, theirs = 0; mine < runs && theirs < other.runs;) {
      if (start(mine) + run_bytes <= other.start(theirs)) {
        ++mine;
      } else if (other.start(theirs) + other.run_bytes <= start(mine)) {
        ++theirs;
      } else {
        return true;
      }
    }
    return false;
  }
};

Region region_of(const void* first, const Layout& layout) {
  return {first, static_cast<size_t>(layout.rows * layout.element_bytes()),
          static_cast<size_t>(layout.leading * layout.element_bytes()), static_cast<size_t>(layout.columns)};
}

using Matrices = std::array<const void*, 4>;

void require_usable_memory(const Problem& problem, const Matrices& matrices, const Preference& promised,
                           const Region& workspace, bool reads_c) {
  constexpr std::array names{"cuBLASLt's A", "cuBLASLt's B", "cuBLASLt's C", "cuBLASLt's D"};
  if (workspace.run_bytes > 0) {
    require_device_memory(workspace.first, workspace.run_bytes, "cuBLASLt's workspace");
  }
  const bool in_place = matrices[2] == matrices[3];
  const Region d = region_of(matrices[3], problem.layouts[3]);
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (i == 2 && !reads_c && matrices[i] == nullptr) continue;
    const Region region = region_of(matrices[i], problem.layouts[i]);
    const auto refuse = [&](const char* fault) { violation(std::string(names[i]) + fault); };
    require_device_memory(region.first, region.extent_bytes(), names[i]);
    const auto alignment = std::max<size_t>(promised.alignment_bytes[i], problem.layouts[i].element_bytes());
    if (region.start(0) % alignment != 0 || region.step_bytes % alignment != 0) {
      refuse(" is less aligned than the heuristic was told");
    }
    if (workspace.run_bytes > 0 && region.overlaps(workspace)) refuse(" overlaps the workspace");
    if ((i < 2 || (i == 2 && !in_place)) && region.overlaps(d)) refuse(" overlaps D");
  }
}

void require_usable_bias(const Problem& problem, const Algorithm& algorithm) {
  const Description& description = problem.description;
  const Layout& d = problem.layouts[3];
  require_device_memory(description.bias, d.rows * d.element_bytes(), "cuBLASLt's bias");
  if (description.bias_alignment_bytes() < algorithm.bias_alignment_bytes) {
    violation("cuBLASLt's bias is less aligned than the one that the heuristic saw");
  }
}

HostMatmul matmul_of(const Problem& problem, const Matrices& matrices, const Preference& allowed) {
  const auto operand = [&](size_t i) {
    const Layout& layout = problem.layouts[i];
    Operand result{const_cast<void*>(matrices[i]), layout.type == CUDA_R_16BF};
    (problem.transposed(i) ? result.row_step : result.column_step) = layout.leading;
    return result;
  };
  HostMatmul matmul{operand(0),      operand(1),         operand(2),        operand(3),
                    problem.rows(3), problem.columns(3), problem.columns(0)};
  if (problem.description.has_bias()) matmul.bias = {problem.description.bias, matmul.d.bf16};
  matmul.tf32 = problem.description.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  // Both schemes need a workspace, for counters or for the parts.
  constexpr uint32_t in_output_type =
      CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  if (matmul.d.bf16 && (allowed.reductions & in_output_type) != 0 && allowed.workspace_bytes > 0) {
    matmul.parts = std::min<int64_t>(matmul.depth, 4);
  }
  return matmul;
}

// Only its ends: all of it would take longer than a small matmul.
void spoil(void* workspace, size_t bytes) {
  if (bytes == 0) return;
  const size_t count = std::min<size_t>(bytes, 32 << 10);
  std::memset(workspace, 0xff, count);
  std::memset(static_cast<std::byte*>(workspace) + bytes - count, 0xff, count);
}

void require_current(cublasLtHandle_t handle) {
  if (handle->gpu != current_gpu()) violation("a cuBLASLt handle was used on another GPU than its own");
}

}  // namespace

int64_t heuristic_calls() { return heuristics; }

}  // namespace zrun::emulated

using namespace zrun::emulated;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char* cublasLtGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS: return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED: return "not initialized";
    case CUBLAS_STATUS_INVALID_VALUE: return "invalid value";
    case CUBLAS_STATUS_NOT_SUPPORTED: return "not supported";
    default: return "unknown status";
  }
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  int ordinal = 0;
  if (cudaGetDevice(&ordinal) != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  return create(handle, cublasLtContext{current_gpu()});
}

// Waits for the whole GPU, as the library is documented to.
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  Lock lock = lock_machine();
  for (const Mark& end : pending_ends(handle->gpu)) reach(lock, end);
  return destroy<cublasLtContext>(handle);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmul, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (compute != CUBLAS_COMPUTE_32F && compute != CUBLAS_COMPUTE_32F_FAST_TF32) {
    violation("the double of cuBLASLt lacks this compute type");
  }
  return create(matmul, Description{compute, scale});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmul,
                                              cublasLtMatmulDescAttributes_t attribute, const void* value,
                                              size_t bytes) {
  auto& description = behind<Description>(matmul);
  switch (attribute) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(description.transforms[0], value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(description.transforms[1], value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(description.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(description.bias, value, bytes);
    default: violation("the double of cuBLASLt lacks this attribute of a matmul");
  }
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmul) { return destroy<Description>(matmul); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  if (type != CUDA_R_32F && type != CUDA_R_16BF) violation("the double of cuBLASLt lacks this element type");
  if (rows > INT32_MAX || columns > INT32_MAX) violation("the double of cuBLASLt lacks sizes beyond 32 bits");
  return create(layout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), leading});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  auto& allowed = behind<Preference>(preference);
  switch (attribute) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(allowed.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(allowed.reductions, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(allowed.alignment_bytes[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(allowed.alignment_bytes[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(allowed.alignment_bytes[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(allowed.alignment_bytes[3], value, bytes);
    default: violation("the double of cuBLASLt lacks this preference");
  }
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return destroy<Preference>(preference);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  ++heuristics;
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  require_current(handle);
  if (wanted <= 0) return CUBLAS_STATUS_INVALID_VALUE;
  *found = 0;
  const Problem problem(matmul, {a, b, c, d});
  if (const cublasStatus_t status = problem.status(); status != CUBLAS_STATUS_SUCCESS) return status;
  const Algorithm algorithm{problem.digest(), behind<Preference>(preference),
                            problem.description.bias_alignment_bytes()};
  for (const uint32_t alignment : algorithm.preference.alignment_bytes) {
    if (!std::has_single_bit(alignment)) violation("an alignment for cuBLASLt is no power of two");
  }
  if (setting("FAULT") == "no_algorithm" ||
      (setting("FAULT") == "no_epilogue" && problem.description.has_bias())) {
    // The library has two ways to say so.
    return algorithm.problem % 2 == 0 ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
  }
  results[0] = {
      .workspaceSize = algorithm.preference.workspace_bytes, .state = CUBLAS_STATUS_SUCCESS, .wavesCount = 1};
  std::memcpy(&results[0].algo, &algorithm, sizeof(algorithm));
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  require_current(handle);
  if (alpha == nullptr || beta == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  const Problem problem(description, {a_layout, b_layout, c_layout, d_layout});
  if (const cublasStatus_t status = problem.status(); status != CUBLAS_STATUS_SUCCESS) return status;
  Algorithm algorithm;
  if (chosen != nullptr) std::memcpy(static_cast<void*>(&algorithm), chosen, sizeof(algorithm));
  if (algorithm.problem != problem.digest()) {
    violation("cuBLASLt's heuristic did not name this algorithm for this problem");
  }
  if (workspace_bytes < algorithm.preference.workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
    violation("cuBLASLt's workspace is not aligned to 256 bytes");
  }

  if (setting("FAULT") == "late_refusal") return CUBLAS_STATUS_NOT_SUPPORTED;
  if (c == d && c_layout != d_layout) violation("cuBLASLt's C and D are one matrix with two layouts");

  const Matrices matrices{a, b, c, d};
  HostMatmul matmul = matmul_of(problem, matrices, algorithm.preference);
  // The real library has other kernels for large sizes, and one of those may be the only wrong one.
  const bool is_large = std::max(problem.layouts[3].rows, problem.layouts[3].columns) >= 256;
  const bool is_wrong = setting("FAULT") == "matmul" || (setting("FAULT") == "large_matmul" && is_large);
  matmul.alpha = *static_cast<const float*>(alpha) * (is_wrong ? 1.5F : 1);
  matmul.beta = *static_cast<const float*>(beta);
  matmul.adds_c_midway = setting("FAULT") == "early_addend";
  if (problem.description.has_bias()) require_usable_bias(problem, algorithm);
  if (setting("FAULT") == "no_bias") matmul.bias = {};
  require_usable_memory(problem, matrices, algorithm.preference, {workspace, workspace_bytes},
                        matmul.beta != 0);
  if (observer != nullptr) {
    observer->on_matmul();
    return CUBLAS_STATUS_SUCCESS;
  }
  enqueue(stream, "a cuBLASLt matmul", [=] {
    spoil(workspace, workspace_bytes);
    matmul.run();
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
