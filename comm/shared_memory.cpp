#include "comm/shared_memory.h"

#include <sys/mman.h>
#include <sys/shm.h>

#include <filesystem>

#include "comm/every_rank.h"
#include "comm/rendezvous.h"
#include "core/text.h"

namespace zrun {
namespace {

// A segment's id means something only on one kernel, and in one IPC namespace.
bool see_same_segments(JobControl& job) {
  std::error_code unknown;
  const std::filesystem::path space = std::filesystem::read_symlink("/proc/self/ns/ipc", unknown);
  return !first_to_differ(job, unknown ? std::to_string(job.rank()) : network_identity() + space.string());
}

DeviceMemory attach_segment(int id, int64_t bytes) {
  void* memory = ::shmat(id, nullptr, 0);
  if (reinterpret_cast<intptr_t>(memory) == -1) return nullptr;
  ::madvise(memory, bytes, MADV_HUGEPAGE);  // Only advice: fewer TLB misses in matmuls.
  return {static_cast<std::byte*>(memory), [](std::byte* data) { ::shmdt(data); }};
}

}  // namespace

DeviceMemory share_memory(JobControl& job, int64_t bytes) {
  if (!see_same_segments(job)) return nullptr;
  DeviceMemory memory;
  const std::string id = text_from_first_rank(job, [&] {
    const int made = ::shmget(IPC_PRIVATE, bytes, SHM_NORESERVE | SHM_R | SHM_W);
    memory = attach_segment(made, bytes);
    // Linux still lets the other ranks attach, and frees the segment however the last of them ends.
    ::shmctl(made, IPC_RMID, nullptr);
    return memory ? std::to_string(made) : "none";
  });
  if (const std::optional<int64_t> made = parse_number<int64_t>(id); made && !memory) {
    memory = attach_segment(static_cast<int>(*made), bytes);
  }
  return largest_of_all_ranks(job, memory ? 0 : 1) == 0 ? memory : nullptr;
}

}  // namespace zrun
