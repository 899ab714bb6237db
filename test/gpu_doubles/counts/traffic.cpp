// The kernels are compiled so that each load and store calls one of the hooks at the end of this file.
#include "test/gpu_doubles/counts/traffic.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "test/gpu_doubles/memory.h"

namespace zrun::emulated {
namespace {

constexpr uintptr_t sector_bytes = 32;  // The unit in which a GPU moves memory.
// A block's share of an H100's 50 MB of L2 cache, with four blocks on each of its 132 SMs.
constexpr int64_t cache_bytes = 95'000;

enum class Access { read, write };

// An access is free if the same sector had one of the same kind within the last cache_bytes of traffic.
class CacheModel {
 public:
  void touch(uintptr_t address, size_t bytes, Access access) {
    // Most accesses are to a thread's stack, which the lookup below is too slow for.
    const uintptr_t page = address / 4096;
    uintptr_t& host_page = host_pages_[page % host_pages_.size()];
    if (host_page == page) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (allocation_near(reinterpret_cast<const void*>(address)) == nullptr) {
      host_page = page;
      return;
    }
    for (uintptr_t sector = address / sector_bytes; sector * sector_bytes < address + bytes; ++sector) {
      const auto [entry, is_new] = last_use_.try_emplace((2 * sector) + static_cast<uintptr_t>(access));
      if (is_new || moved_bytes_ - entry->second > cache_bytes) moved_bytes_ += sector_bytes;
      entry->second = moved_bytes_;
    }
  }

  int64_t moved_bytes() const { return moved_bytes_; }

 private:
  std::unordered_map<uintptr_t, int64_t> last_use_;
  std::array<uintptr_t, 61> host_pages_{};
  int64_t moved_bytes_ = 0;
};

thread_local CacheModel* watching = nullptr;

void note_access(uintptr_t address, size_t bytes, Access access) {
  // The model's own containers may share instrumented template code with the kernels.
  if (CacheModel* cache = std::exchange(watching, nullptr)) {
    cache->touch(address, bytes, access);
    watching = cache;
  }
}

}  // namespace

void note_read(const void* address, size_t bytes) {
  note_access(reinterpret_cast<uintptr_t>(address), bytes, Access::read);
}

double measure_traffic(const Kernel& kernel) {
  constexpr uint64_t sampled_blocks = 3;
  CacheModel cache;
  watching = &cache;
  const uint64_t count = std::min(kernel.blocks(), sampled_blocks);
  const uint64_t first = (kernel.blocks() - count) / 2;
  // This block brings in what all blocks read, such as a norm's weight.
  if (first > 0) run_block(kernel, first - 1);
  const int64_t before = cache.moved_bytes();
  for (uint64_t block = first; block < first + count; ++block) run_block(kernel, block);
  watching = nullptr;
  return static_cast<double>(cache.moved_bytes() - before) * static_cast<double>(kernel.blocks()) /
         static_cast<double>(count);
}

}  // namespace zrun::emulated

using zrun::emulated::Access;
using zrun::emulated::note_access;

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define ZRUN_DEFINE_HOOKS(BYTES)                                                            \
  void __tsan_read##BYTES(uintptr_t address) { note_access(address, BYTES, Access::read); } \
  void __tsan_write##BYTES(uintptr_t address) { note_access(address, BYTES, Access::write); }

extern "C" {
ZRUN_DEFINE_HOOKS(1)
ZRUN_DEFINE_HOOKS(2)
ZRUN_DEFINE_HOOKS(4)
ZRUN_DEFINE_HOOKS(8)
ZRUN_DEFINE_HOOKS(16)
void __tsan_read_range(uintptr_t address, size_t bytes) { note_access(address, bytes, Access::read); }
void __tsan_write_range(uintptr_t address, size_t bytes) { note_access(address, bytes, Access::write); }
void __tsan_init() {}
void __tsan_vptr_update(void* /*object*/, void* /*table*/) {}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
