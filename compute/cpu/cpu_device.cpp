#include "compute/cpu/cpu_device.h"

#include <dnnl.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <mutex>

#include "compute/cpu/cpu_stream.h"
#include "compute/cpu/kernels.h"
#include "core/text.h"

namespace zrun {
namespace {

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
    return cpu::make_stream(role == StreamRole::compute ? threads_ : 1, native_bf16_);
  }

  std::unique_ptr<Event> make_event() override { return cpu::make_event(); }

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
