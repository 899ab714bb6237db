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

// It does not say whether there is an addend, so that one algorithm serves both cases.
struct Problem {
  Transpose transpose;
  std::array<Form, 4> forms;
  bool has_bias;
  int64_t workspace_bytes;

  auto operator<=>(const Problem&) const = default;
};

struct Plan {
  Owned<cublasLtMatmulDesc_t> descriptor;
  std::vector<Owned<cublasLtMatrixLayout_t>> layouts;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
};

constexpr int64_t bias_alignment_bytes = 16;

template <class Value>
void set_attribute(const Plan& plan, cublasLtMatmulDescAttributes_t attribute, Value value) {
  require(
      lt().set_attribute(plan.descriptor.get(), attribute, static_cast<const void*>(&value), sizeof value),
      "set a matmul attribute");
}

Plan describe(const Problem& problem, bool tf32) {
  const bool rounds_inputs = tf32 && problem.forms[0].type == DType::f32;
  Plan plan{make_owned(lt().make_product, lt().free_product,
                       rounds_inputs ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)};
  if (problem.transpose != Transpose::neither) {
    const auto operand =
        problem.transpose == Transpose::b ? CUBLASLT_MATMUL_DESC_TRANSA : CUBLASLT_MATMUL_DESC_TRANSB;
    set_attribute(plan, operand, int32_t{CUBLAS_OP_T});
  }
  if (problem.has_bias) set_attribute(plan, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
  for (const Form& form : problem.forms) {
    plan.layouts.push_back(make_owned(lt().make_layout, lt().free_layout,
                                      form.type == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F, form.columns,
                                      form.rows, form.stride));
  }
  return plan;
}

std::optional<cublasLtMatmulAlgo_t> choose_algorithm(cublasLtHandle_t handle, const Problem& problem,
                                                     const Plan& plan) {
  const auto preference = make_owned(lt().make_preference, lt().free_preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    require(lt().set_preference(preference.get(), attribute, &value, sizeof value), "set a matmul attribute");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, static_cast<uint64_t>(problem.workspace_bytes));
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

bool has_library_types(const op::Matmul& op) {
  return op.a.type == op.b.type && (!op.addend || op.addend.type == op.out.type) &&
         (op.a.type == DType::bf16 || op.out.type == DType::f32);
}

// The epilogue takes a bias only in the output's type, and its fast kernels only an aligned one.
bool fits_epilogue(const Tensor& bias, const Tensor& out) {
  return bias.type == out.type && reinterpret_cast<uintptr_t>(bias.data) % bias_alignment_bytes == 0;
}

// An epilogue may fuse alpha's product with the addition, or add the bias last. Either would round
// differently from a separate addition, unless there is no bias and alpha's product is exact.
bool epilogue_adds_last(const op::Matmul& op) {
  int exponent = 0;
  return !op.bias && std::abs(std::frexp(op.alpha, &exponent)) == 0.5F;
}

// The matmul that gives one block of the result, without the addend.
op::Matmul product_of(const op::Matmul& op, Range rows, Range columns, const Tensor& out) {
  const Range depth{0, op.transpose == Transpose::a ? op.a.rows : op.a.columns};
  return {.a = op.transpose == Transpose::a ? op.a.block(depth, rows) : op.a.block(rows, depth),
          .b = op.transpose == Transpose::b ? op.b.block(columns, depth) : op.b.block(depth, columns),
          .out = out,
          .transpose = op.transpose,
          .alpha = op.alpha,
          .bias = op.bias ? op.bias.slice(columns) : Tensor{}};
}

}  // namespace

struct MatmulPlans::State {
  const Plan& plan_for(const Problem& problem) {
    if (const auto known = plans.find(problem); known != plans.end()) return known->second;
    // Unpadded micro-batches bring new row counts for as long as a run lasts.
    constexpr size_t most_plans = 4096;
    if (plans.size() >= most_plans) plans.clear();
    Plan plan = describe(problem, options.tf32);
    // The heuristic reads the bias's alignment off its address, so it is shown the least that a bias has.
    if (problem.has_bias) {
      set_attribute(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, queue.workspace.data + bias_alignment_bytes);
    }
    plan.algorithm = choose_algorithm(handle.get(), problem, plan);
    return plans.emplace(problem, std::move(plan)).first->second;
  }

  // The library may also refuse only now that it sees the pointers.
  bool try_library(const op::Matmul& op, const Tensor& workspace) {
    const Operands operands{op.b, op.a, op.addend ? op.addend : op.out, op.out};
    const auto& [a, b, c, d] = operands;
    const Plan& plan = plan_for(
        {op.transpose, {Form(a), Form(b), Form(c), Form(d)}, static_cast<bool>(op.bias), workspace.bytes()});
    if (!plan.algorithm) return false;
    if (op.bias) set_attribute(plan, CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias.data);
    const float beta = op.addend ? 1 : 0;
    // One matrix must also have one descriptor.
    cublasLtMatrixLayout_t c_layout = plan.layouts[c.data == d.data ? 3 : 2].get();
    const cublasStatus_t status =
        lt().multiply(handle.get(), plan.descriptor.get(), &op.alpha, a.data, plan.layouts[0].get(), b.data,
                      plan.layouts[1].get(), &beta, c.data, c_layout, d.data, plan.layouts[3].get(),
                      &*plan.algorithm, workspace.data, workspace.bytes(), queue.stream);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
    require(status, "multiply");
    return true;
  }

  void multiply(const op::Matmul& op, const Tensor& workspace) {
    if (op.bias && fits_epilogue(op.bias, op.out) && try_library(op, workspace)) return;
    if (try_library({op.a, op.b, op.out, op.transpose, op.addend, op.alpha}, workspace)) {
      const Tensor in_each_row{op.bias.data, op.bias.type, op.out.rows, op.out.columns, 0};
      if (op.bias) execute(queue, op::Scale{op.out, op.out, 1, in_each_row});
      return;
    }
    if (options.notify) {
      std::exchange(options.notify, {})(fmt::format(
          "cuBLASLt has no algorithm for a matmul of {} by {}, so such shapes use a much slower kernel",
          op.out.rows, op.out.columns));
    }
    execute(queue, op);
  }

  // Finishes each tile of the product in half of the workspace, and then adds the addend. A matmul without an
  // addend takes the same route, because a tile may get another algorithm than the whole.
  void multiply_in_tiles(const op::Matmul& op) {
    constexpr int64_t edge_multiple = 128;
    const int64_t half = queue.workspace.columns / 2;
    const Tensor scratch = queue.workspace.slice({half, 2 * half});
    const auto longest_edge = [&](int64_t other) { return half / other / edge_multiple * edge_multiple; };
    const int64_t square_edge = std::lround(std::sqrt(half));
    const int64_t stride =
        std::min(round_up(op.out.columns, 4), longest_edge(std::min(op.out.rows, square_edge)));
    for_each_chunk({0, op.out.rows}, half / stride < op.out.rows ? longest_edge(stride) : op.out.rows,
                   [&](Range rows) {
                     for_each_chunk({0, op.out.columns}, stride, [&](Range columns) {
                       const Tensor product =
                           scratch.shaped(rows.size(), stride).block({0, rows.size()}, {0, columns.size()});
                       multiply(product_of(op, rows, columns, product), queue.workspace.slice({0, half}));
                       execute(queue, op::Scale{product, op.out.block(rows, columns), 1,
                                                op.addend ? op.addend.block(rows, columns) : Tensor{}});
                     });
                   });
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

void MatmulPlans::multiply(const op::Matmul& op, AddendMode mode) {
  const Queue& queue = state_->queue;
  if (!has_library_types(op) || op.a.elements() == 0 || op.b.elements() == 0) return execute(queue, op);
  if (op.out.type != DType::f32) return state_->multiply(op, queue.workspace);
  if (mode == AddendMode::separate_kernel || !epilogue_adds_last(op)) return state_->multiply_in_tiles(op);
  op::Matmul adjusted = op;
  // An addend that is laid out differently from `out` could change the algorithm.
  if (op.addend && Form(op.addend) != Form(op.out)) {
    execute(queue, op::Convert{op.addend, op.out});
    adjusted.addend = op.out;
  }
  state_->multiply(adjusted, queue.workspace);
}

}  // namespace cuda

std::string cublaslt_version() {
  const size_t version = cuda::lt().version();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace zrun
