#include "compute/cpu/cpu_device.h"

#include <dnnl.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <mutex>

#include <condition_variable>
#include <deque>
#include <set>
#include <thread>
#include "compute/cpu/kernels.h"
#include "core/text.h"

namespace zrun {
namespace {

// How many of a stream's tasks are done.
class Timeline {
 public:
  void advance(const std::exception_ptr& failure) {
    const std::scoped_lock lock(mutex_);
    failure_ = failure;
    ++finished_;
    // Waking a waiting thread after every task would slow the compute thread.
    if (awaited_.erase(finished_) > 0) reached_.notify_all();
  }

  // Returns the stream's failure, if it has one.
  std::exception_ptr await(int64_t position) {
    std::unique_lock lock(mutex_);
    if (finished_ < position) awaited_.insert(position);
    reached_.wait(lock, [&] { return finished_ >= position; });
    return failure_;
  }

 private:
  std::mutex mutex_;  // Guards the rest.
  std::condition_variable reached_;
  int64_t finished_ = 0;
  std::set<int64_t> awaited_;
  std::exception_ptr failure_;
};

struct Mark {
  std::shared_ptr<Timeline> timeline;
  int64_t position = 0;

  void await() const {
    if (!timeline) return;
    if (const std::exception_ptr failure = timeline->await(position)) std::rethrow_exception(failure);
  }
};

struct CpuEvent final : Event {
  Mark mark;
};

// A queue with its own thread, which runs each operation together with `threads` - 1 workers.
class CpuStream final : public Stream {
 public:
  CpuStream(int threads, bool native_bf16) : workers_(threads, native_bf16), thread_([this] { serve(); }) {}

  // Work that has not started is dropped, because unwinding must not wait for a collective.
  ~CpuStream() override {
    {
      const std::scoped_lock lock(mutex_);
      closing_ = true;
    }
    has_work_.notify_one();
    thread_.join();
  }

  void run(const Operation& operation) override { enqueue(operation); }
  void call(std::function<void()> host_function) override { enqueue(std::move(host_function)); }

  void upload(std::span<const std::byte> bytes, const Tensor& to) override {
    expect(to.contiguous() && to.bytes() == std::ssize(bytes), "an upload that fills its tensor");
    call([copy = std::vector(bytes.begin(), bytes.end()), to] { std::ranges::copy(copy, to.data); });
  }

  void download(const Tensor& from, std::span<std::byte> bytes) override {
    expect(from.contiguous() && from.bytes() == std::ssize(bytes), "a download of a whole tensor");
    synchronize();
    std::copy_n(from.data, bytes.size(), bytes.data());
  }

  void record(Event& event) override { dynamic_cast<CpuEvent&>(event).mark = {timeline_, issued_}; }
  void wait(const Event& event) override { enqueue(dynamic_cast<const CpuEvent&>(event).mark); }
  void synchronize() override { Mark{timeline_, issued_}.await(); }

 private:
  using Task = std::variant<Operation, Mark, std::function<void()>>;

  void enqueue(Task task) {
    // Bounds the queue's memory however long a step is.
    constexpr int64_t lead_tasks = 2048;
    if (++issued_ % lead_tasks == 0) timeline_->await(issued_ - lead_tasks);
    {
      const std::scoped_lock lock(mutex_);
      queue_.push_back(std::move(task));
    }
    has_work_.notify_one();
  }

  void serve() {
    cpu::prepare_compute_thread();
    std::exception_ptr failure;
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [this] { return closing_ || !queue_.empty(); });
      if (queue_.empty()) return;
      if (closing_ && !failure) failure = std::make_exception_ptr(SystemError("the stream was closed"));
      const Task task = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      try {
        if (!failure) perform(task);
      } catch (...) {
        failure = std::current_exception();
      }
      timeline_->advance(failure);
      lock.lock();
    }
  }

  void perform(const Task& task) {
    if (const auto* operation = std::get_if<Operation>(&task)) {
      std::visit([this](const auto& arguments) { cpu::execute(workers_, arguments); }, *operation);
    } else if (const auto* mark = std::get_if<Mark>(&task)) {
      mark->await();
    } else {
      std::get<std::function<void()>>(task)();
    }
  }

  cpu::Workers workers_;
  std::shared_ptr<Timeline> timeline_ = std::make_shared<Timeline>();
  int64_t issued_ = 0;  // Used by the host thread alone.
  std::mutex mutex_;    // Guards queue_ and closing_.
  std::condition_variable has_work_;
  std::deque<Task> queue_;
  bool closing_ = false;
  std::thread thread_;
};

// Each instruction set's value holds the bits of those that it includes.
bool onednn_uses(dnnl_cpu_isa_t instructions) {
  const auto needed = static_cast<unsigned>(instructions);
  return (static_cast<unsigned>(dnnl_get_effective_cpu_isa()) & needed) == needed;
}

// So that ONEDNN_MAX_CPU_ISA caps all kernels, and a newer processor can run an older one's.
void follow_onednn_instruction_limit() {
  if (onednn_uses(dnnl_cpu_isa_avx512_core)) return;
  hwy::DisableTargets(HWY_AVX3 | (onednn_uses(dnnl_cpu_isa_avx2) ? 0 : HWY_AVX2));
}

class CpuDevice final : public Device {
 public:
  CpuDevice(int threads, bool native_bf16) : threads_(threads), native_bf16_(native_bf16) {}

  std::string description() const override {
    return fmt::format("CPU ({}{}), {}", cpu::instruction_set_name(), native_bf16_ ? " with bf16" : "",
                       format_count(threads_, "thread"));
  }

  DeviceMemory allocate(int64_t bytes) override {
    const size_t length = std::max<int64_t>(bytes, 1);
    void* memory = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw OutOfMemory("out of memory: a rank needs " + format_bytes(bytes),
                        "lower micro_batch_size or sequence_len, set gradient_checkpointing: true, or use a "
                        "higher zero_stage on more ranks");
    }
    ::madvise(memory, length, MADV_HUGEPAGE);  // Only advice: fewer TLB misses in matmuls.
    return {static_cast<std::byte*>(memory), [length](std::byte* data) { ::munmap(data, length); }};
  }

  std::unique_ptr<Stream> make_stream(StreamRole role) override {
    return std::make_unique<CpuStream>(role == StreamRole::compute ? threads_ : 1, native_bf16_);
  }

  std::unique_ptr<Event> make_event() override { return std::make_unique<CpuEvent>(); }

 private:
  int threads_;
  bool native_bf16_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(int threads, Bf16Matmul bf16_matmul) {
  static std::once_flag limited;
  std::call_once(limited, follow_onednn_instruction_limit);
  return std::make_unique<CpuDevice>(
      threads, bf16_matmul == Bf16Matmul::fastest && onednn_uses(dnnl_cpu_isa_avx512_core_bf16));
}

}  // namespace zrun
