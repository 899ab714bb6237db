#include "compute/cuda/matmul.h"

#include <cublasLt.h>

#include <map>
#include <optional>

#include "core/shared_library.h"

namespace zrun {
namespace cuda {
namespace {

struct CublasLt {
  SharedLibrary library{
      "cuBLASLt", "cublasLtMatmul", {ZRUN_CUBLASLT_FILE, fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)}};
  decltype(&cublasLtGetVersion) version = ZRUN_FIND(library, cublasLtGetVersion);
  decltype(&cublasLtGetStatusString) status_text = ZRUN_FIND(library, cublasLtGetStatusString);
  decltype(&cublasLtCreate) make_handle = ZRUN_FIND(library, cublasLtCreate);
  decltype(&cublasLtDestroy) free_handle = ZRUN_FIND(library, cublasLtDestroy);
  decltype(&cublasLtMatmulDescCreate) make_product = ZRUN_FIND(library, cublasLtMatmulDescCreate);
  decltype(&cublasLtMatmulDescSetAttribute) set_attribute =
      ZRUN_FIND(library, cublasLtMatmulDescSetAttribute);
  decltype(&cublasLtMatmulDescDestroy) free_product = ZRUN_FIND(library, cublasLtMatmulDescDestroy);
  decltype(&cublasLtMatrixLayoutCreate) make_layout = ZRUN_FIND(library, cublasLtMatrixLayoutCreate);
  decltype(&cublasLtMatrixLayoutDestroy) free_layout = ZRUN_FIND(library, cublasLtMatrixLayoutDestroy);
  decltype(&cublasLtMatmulPreferenceCreate) make_preference =
      ZRUN_FIND(library, cublasLtMatmulPreferenceCreate);
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference =
      ZRUN_FIND(library, cublasLtMatmulPreferenceSetAttribute);
  decltype(&cublasLtMatmulPreferenceDestroy) free_preference =
      ZRUN_FIND(library, cublasLtMatmulPreferenceDestroy);
  decltype(&cublasLtMatmulAlgoGetHeuristic) choose = ZRUN_FIND(library, cublasLtMatmulAlgoGetHeuristic);
  decltype(&cublasLtMatmul) multiply = ZRUN_FIND(library, cublasLtMatmul);
};

const CublasLt& lt() {
  static const CublasLt loaded;
  return loaded;
}

void require(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw SystemError("cuBLASLt failed to {}: {}; 'zrun doctor' checks the GPU and its libraries", action,
                    lt().status_text(status));
}

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class Make, class... Arguments>
Owned<Handle> make_owned(Make make, cublasStatus_t (*release)(Handle), Arguments... arguments) {
  Handle handle = nullptr;
  require(make(&handle, arguments...), "create a handle or a descriptor");
  return {handle, release};
}

// cuBLASLt is column-major, so it sees each of our matrices transposed, and is asked for
// out' = op(b)' op(a)'. These are its A, B, C and D.
using Operands = std::array<Tensor, 4>;

// All of an operand that the choice of an algorithm may depend on.
struct Form {
  // No kernel gains from more than 16 bytes, and reporting more would tie the algorithm to an address.
  explicit Form(const Tensor& tensor)
      : type(tensor.type),
        rows(tensor.rows),
        columns(tensor.columns),
        stride(tensor.stride),
        alignment_bytes(1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) |
                                               static_cast<uintptr_t>(stride * element_bytes(type)) | 16U)) {}
  auto operator<=>(const Form&) const = default;

  DType type;
  int64_t rows;
  int64_t columns;
  int64_t stride;
  uint32_t alignment_bytes;
};

struct Problem {
  Transpose transpose;
  std::array<Form, 4> forms;

  auto operator<=>(const Problem&) const = default;
};

struct Plan {
  Owned<cublasLtMatmulDesc_t> descriptor;
  std::vector<Owned<cublasLtMatrixLayout_t>> layouts;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

Plan describe(const Problem& problem, bool tf32) {
  const bool rounds_inputs = tf32 && problem.forms[0].type == DType::f32;
  Plan plan{make_owned(lt().make_product, lt().free_product,
                       rounds_inputs ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)};
  if (problem.transpose != Transpose::neither) {
    const int32_t transposed = CUBLAS_OP_T;
    const auto operand =
        problem.transpose == Transpose::b ? CUBLASLT_MATMUL_DESC_TRANSA : CUBLASLT_MATMUL_DESC_TRANSB;
    require(lt().set_attribute(plan.descriptor.get(), operand, &transposed, sizeof transposed),
            "set a matmul attribute");
  }
  for (const Form& form : problem.forms) {
    plan.layouts.push_back(make_owned(lt().make_layout, lt().free_layout,
                                      form.type == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F, form.columns,
                                      form.rows, form.stride));
  }
  return plan;
}

std::optional<cublasLtMatmulAlgo_t> choose_algorithm(cublasLtHandle_t handle, const Problem& problem,
                                                     const Plan& plan, uint64_t workspace_bytes) {
  const auto preference = make_owned(lt().make_preference, lt().free_preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require(lt().set_preference(preference.get(), attribute, &value, sizeof value), "set a matmul attribute");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  // The other split-K schemes keep partial sums in the output's type, which may be bf16.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.forms[0].alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.forms[1].alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.forms[2].alignment_bytes);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.forms[3].alignment_bytes);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status =
      lt().choose(handle, plan.descriptor.get(), plan.layouts[0].get(), plan.layouts[1].get(),
                  plan.layouts[2].get(), plan.layouts[3].get(), preference.get(), 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return std::nullopt;
  require(status, "choose an algorithm");
  return found > 0 && best.state == CUBLAS_STATUS_SUCCESS ? std::optional(best.algo) : std::nullopt;
}

bool has_library_types(const Operands& operands) {
  const auto& [a, b, c, d] = operands;
  return a.type == b.type && c.type == d.type && (a.type == DType::bf16 || d.type == DType::f32);
}

}  // namespace

struct MatmulPlans::State {
  const Plan& plan_for(const Problem& problem) {
    if (const auto known = plans.find(problem); known != plans.end()) return known->second;
    // Unpadded micro-batches bring new row counts for as long as a run lasts.
    constexpr size_t most_plans = 4096;
    if (plans.size() >= most_plans) plans.clear();
    Plan plan = describe(problem, options.tf32);
    plan.algorithm = choose_algorithm(handle.get(), problem, plan, queue.workspace.bytes());
    return plans.emplace(problem, std::move(plan)).first->second;
  }

  // The library may also refuse only now that it sees the pointers.
  bool multiply(const Plan& plan, const Operands& operands, float beta) const {
    if (!plan.algorithm) return false;
    const auto& [a, b, c, d] = operands;
    const float alpha = 1;
    // One matrix must also have one descriptor.
    cublasLtMatrixLayout_t c_layout = plan.layouts[c.data == d.data ? 3 : 2].get();
    const cublasStatus_t status =
        lt().multiply(handle.get(), plan.descriptor.get(), &alpha, a.data, plan.layouts[0].get(), b.data,
                      plan.layouts[1].get(), &beta, c.data, c_layout, d.data, plan.layouts[3].get(),
                      &*plan.algorithm, queue.workspace.data, queue.workspace.bytes(), queue.stream);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    require(status, "multiply");
    return true;
  }

  Queue queue;
  GpuOptions options;
  Owned<cublasLtHandle_t> handle;
  std::map<Problem, Plan> plans;
};

MatmulPlans::MatmulPlans(const Queue& queue, const GpuOptions& options)
    : state_(std::make_unique<State>(State{queue, options, make_owned(lt().make_handle, lt().free_handle)})) {
}

MatmulPlans::~MatmulPlans() = default;

bool MatmulPlans::try_multiply(const op::Matmul& op) {
  const Operands operands{op.b, op.a, op.addend ? op.addend : op.out, op.out};
  if (!has_library_types(operands) || op.a.elements() == 0 || op.b.elements() == 0) return false;
  const auto& [a, b, c, d] = operands;
  const Plan& plan = state_->plan_for({op.transpose, {Form(a), Form(b), Form(c), Form(d)}});
  if (state_->multiply(plan, operands, op.addend ? 1 : 0)) return true;
  if (state_->options.notify) {
    std::exchange(state_->options.notify, {})(fmt::format(
        "cuBLASLt has no algorithm for a matmul of {} by {}, so such shapes use a much slower kernel", d.rows,
        d.columns));
  }
  return false;
}

}  // namespace cuda

std::string cublaslt_version() {
  const size_t version = cuda::lt().version();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace zrun
