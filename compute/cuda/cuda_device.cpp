#include <nvtx3/nvToolsExt.h>

#include <list>

#include "compute/cuda/event_timer.h"
#include "compute/cuda/matmul.h"
#include "compute/cuda/native.h"
#include "compute/cuda/staging.h"

namespace zrun {
namespace cuda {
namespace {

constexpr auto operation_names = std::to_array({"Zero",
                                                "Copy",
                                                "Convert",
                                                "Matmul",
                                                "SumColumns",
                                                "GatherRows",
                                                "ScatterAddRows",
                                                "RmsNorm",
                                                "RmsNormBackward",
                                                "Rope",
                                                "Attention",
                                                "AttentionBackward",
                                                "SwiGlu",
                                                "SwiGluBackward",
                                                "CrossEntropy",
                                                "Fold",
                                                "SumRowSquares",
                                                "Sum",
                                                "AdamW",
                                                "RandomNormal",
                                                "Scale",
                                                "CachedAttention",
                                                "DrawTokens",
                                                "Dequantize",
                                                "AddNoise"});
static_assert(operation_names.size() == std::variant_size_v<Operation>);

// Names a stretch of the host's time, and the kernels launched in it, for Nsight.
class ProfiledRange {
 public:
  explicit ProfiledRange(const char* name) { nvtxRangePushA(name); }
  ProfiledRange(const ProfiledRange&) = delete;
  ProfiledRange& operator=(const ProfiledRange&) = delete;
  ~ProfiledRange() { nvtxRangePop(); }
};

struct CudaEvent final : Event {
  explicit CudaEvent(OwnedEvent made) : native(std::move(made)) {}
  OwnedEvent native;
};

struct HostCall {
  static void perform(void* pointer) {
    const auto& call = *static_cast<HostCall*>(pointer);
    try {
      if (!call.context->failure()) call.function();
    } catch (...) {
      call.context->fail(std::current_exception());
    }
  }

  Context* context;
  std::function<void()> function;
};

class CudaStream final : public Stream {
 public:
  // Collectives get priority, so that one need not queue for an SM while other ranks wait for it.
  // The workspace holds the partial sums of attention's backward pass. cuBLAS recommends half as much.
  CudaStream(std::shared_ptr<Context> context, bool computes)
      : context_(std::move(context)),
        stream_(context_->make_stream(!computes)),
        staging_(*context_, stream_.get(), computes ? 8 * mebi : mebi),
        workspace_bytes_(computes ? 64 * mebi : mebi),
        workspace_(context_->allocate(workspace_bytes_)),
        timer_(*context_, stream_.get()) {}

  // Queued work cannot be cancelled, and it uses the members.
  ~CudaStream() override {
    try {
      const CurrentGpu current = context_->make_current();
      context_->await(stream_.get());
      timer_.collect();
      plans_.reset();
    } catch (...) {
      context_->fail(std::current_exception());
      // NOLINTBEGIN(bugprone-unused-return-value)
      calls_.release();  // CUDA may yet make these calls.
      plans_.release();  // Destroying cuBLASLt waits for the whole GPU, which may never be idle again.
      // NOLINTEND(bugprone-unused-return-value)
    }
  }

  cudaStream_t native() const { return stream_.get(); }

  void run(const Operation& operation) override {
    const ProfiledRange range(operation_names.at(operation.index()));
    const CurrentGpu current = context_->make_current();
    const std::shared_ptr<OperationTimes>& times = context_->options().operation_times;
    if (!times || !times->is_started()) return launch(operation);
    timer_.time(operation_names.at(operation.index()), operation, [&] { launch(operation); });
  }

  void call(std::function<void()> host_function) override {
    const CurrentGpu current = context_->make_current();
    calls_->context = context_;
    HostCall& call = calls_->pending.emplace_back(HostCall{context_.get(), std::move(host_function)});
    check(cudaLaunchHostFunc(stream_.get(), HostCall::perform, &call), "queue a host function");
  }

  void upload(std::span<const std::byte> bytes, const Tensor& to) override {
    expect(to.contiguous() && to.bytes() == std::ssize(bytes), "an upload that fills its tensor");
    const ProfiledRange range("Upload");
    const CurrentGpu current = context_->make_current();
    staging_.upload(bytes, to.data);
  }

  void download(const Tensor& from, std::span<std::byte> bytes) override {
    expect(from.contiguous() && from.bytes() == std::ssize(bytes), "a download of a whole tensor");
    const ProfiledRange range("Download");
    const CurrentGpu current = context_->make_current();
    staging_.download(from.data, bytes);
    calls_->pending.clear();
  }

  void record(Event& event) override {
    const CurrentGpu current = context_->make_current();
    check(cudaEventRecord(dynamic_cast<CudaEvent&>(event).native.get(), stream_.get()), "record an event");
  }

  void wait(const Event& event) override {
    const CurrentGpu current = context_->make_current();
    check(cudaStreamWaitEvent(stream_.get(), dynamic_cast<const CudaEvent&>(event).native.get(), 0),
          "wait for an event");
  }

  void synchronize() override {
    const ProfiledRange range("Synchronize");
    const CurrentGpu current = context_->make_current();
    context_->await(stream_.get());
    calls_->pending.clear();
    timer_.collect();
  }

  void wait_for_foreign(void* foreign) override { order(static_cast<cudaStream_t>(foreign), stream_.get()); }
  void make_foreign_wait(void* foreign) override { order(stream_.get(), static_cast<cudaStream_t>(foreign)); }

 private:
  void launch(const Operation& operation) {
    std::visit(
        [this](const auto& arguments) {
          if (!try_fast_kernel(arguments)) execute(queue(), arguments);
        },
        operation);
  }

  void order(cudaStream_t earlier, cudaStream_t later) {
    const CurrentGpu current = context_->make_current();
    if (!handover_) handover_ = context_->make_event();
    check(cudaEventRecord(handover_.get(), earlier), "record an event");
    check(cudaStreamWaitEvent(later, handover_.get(), 0), "wait for an event");
  }

  // Freed by the host, because their destructors may call CUDA, which a CUDA callback must not.
  struct HostCalls {
    std::shared_ptr<Context> context;
    std::list<HostCall> pending;
  };

  Queue queue() const {
    return {stream_.get(),
            Tensor::vector(workspace_.get(), DType::f32, workspace_bytes_ / element_bytes(DType::f32))};
  }

  template <class Arguments>
  bool try_fast_kernel(const Arguments& arguments) {
    const GpuOptions& options = context_->options();
    if constexpr (std::is_same_v<Arguments, op::Matmul>) {
      if (!options.fast.matmul) return false;
      if (!plans_) plans_ = std::make_unique<MatmulPlans>(queue(), options);
      plans_->multiply(arguments, context_->addend_mode());
      return true;
    } else if constexpr (requires { try_flash_attention(queue(), arguments); }) {
      return options.fast.attention && try_flash_attention(queue(), arguments);
    } else {
      return false;
    }
  }

  std::shared_ptr<Context> context_;
  OwnedStream stream_;
  Staging staging_;
  OwnedEvent handover_{nullptr, cudaEventDestroy};
  int64_t workspace_bytes_;
  DeviceMemory workspace_;
  EventTimer timer_;
  std::unique_ptr<MatmulPlans> plans_;
  std::unique_ptr<HostCalls> calls_ = std::make_unique<HostCalls>();
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const GpuOptions& options) : context_(std::make_shared<Context>(options)) {}

  Context& context() const { return *context_; }

  std::string description() const override {
    return fmt::format("GPU ({}, sm_{})", context_->info().name, context_->info().capability);
  }
  DeviceMemory allocate(int64_t bytes) override { return context_->allocate(bytes); }
  DeviceMemory allocate_pinned(int64_t bytes) override { return context_->allocate_pinned(bytes); }
  std::unique_ptr<Stream> make_stream(StreamRole role) override {
    return std::make_unique<CudaStream>(context_, role == StreamRole::compute);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(context_->make_event()); }

 private:
  std::shared_ptr<Context> context_;
};

}  // namespace

void execute(const Queue& queue, const op::Copy& op) {
  if (op.in.bytes() == 0) return;
  check(cudaMemcpyAsync(op.out.data, op.in.data, op.in.bytes(), cudaMemcpyDefault, queue.stream),
        "copy a tensor");
}

int gpu_index(const Device& device) {
  return dynamic_cast<const CudaDevice&>(device).context().options().index;
}

cudaStream_t native_stream(Stream& stream) { return dynamic_cast<CudaStream&>(stream).native(); }

void fail_device(Device& device, const std::exception_ptr& cause) {
  dynamic_cast<CudaDevice&>(device).context().fail(cause);
}

}  // namespace cuda

std::unique_ptr<Device> make_cuda_device(const GpuOptions& options) {
  return std::make_unique<cuda::CudaDevice>(options);
}

void set_addend_mode(Device& gpu, AddendMode mode) {
  dynamic_cast<cuda::CudaDevice&>(gpu).context().set_addend_mode(mode);
}

}  // namespace zrun
