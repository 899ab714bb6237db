#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>

// What connects the ranks of the double of NCCL: a sparse file that each of them maps. It starts as zeros,
// and holds no lock that a killed rank could keep.
namespace zrun::emulated {

// Bytes on their way from one rank to another. Both calls move what they can, and return its size.
struct Channel {
  size_t write(std::span<const char> bytes) {
    const size_t count =
        std::min({bytes.size(), capacity - (written - taken), capacity - (written % capacity)});
    std::memcpy(&ring[written % capacity], bytes.data(), count);
    written += count;
    return count;
  }

  size_t read(std::span<char> bytes) {
    const size_t count = std::min({bytes.size(), written - taken, capacity - (taken % capacity)});
    std::memcpy(bytes.data(), &ring[taken % capacity], count);
    taken += count;
    return count;
  }

  static constexpr size_t capacity = size_t{1} << 19;
  std::atomic<bool> has_sender;  // These two are for send and receive alone.
  std::atomic<bool> has_receiver;
  std::atomic<size_t> written;
  std::atomic<size_t> taken;
  std::array<char, capacity> ring;
};

struct Member {
  std::atomic<bool> present;
  std::atomic<bool> leaving;
  std::atomic<size_t> gpu;           // With its host, as NCCL_HOSTID names that.
  std::atomic<int64_t> collectives;  // That its host has asked for.
};

struct Fabric {
  std::span<Member> members() { return std::span(seats).first(ranks); }

  static constexpr int most_ranks = 16;
  std::atomic<int> ranks;
  std::atomic<int> joined;
  std::array<Member, most_ranks> seats;
  std::array<std::array<Channel, most_ranks>, most_ranks> channels;  // By sender, then by receiver.
};

// The first rank to come makes the file. Null if the system refuses.
inline std::shared_ptr<Fabric> map_fabric(const std::string& path) {
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return nullptr;
  void* memory = ftruncate(file, sizeof(Fabric)) == 0
                     ? mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  close(file);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, sizeof(Fabric), MADV_RANDOM);  // Reading ahead would fill the page cache with zeros.
  return {static_cast<Fabric*>(memory), [](Fabric* fabric) { munmap(fabric, sizeof(Fabric)); }};
}

}  // namespace zrun::emulated
