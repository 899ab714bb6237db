#pragma once

#include <span>
#include <vector>

#include "compute/cuda/context.h"

namespace zrun::cuda {

// Moves bytes between the host and one stream, through pinned memory. An upload crosses to the GPU at once,
// on the copy stream, and waits there in a mirror of the pinned memory until the stream
// reaches it. So neither the host nor the stream waits for the bus, until a whole ring of uploads is still
// untaken.
class Staging {
 public:
  Staging(Context& context, cudaStream_t stream, int64_t ring_bytes);

  void upload(std::span<const std::byte> bytes, std::byte* to);
  void download(const std::byte* from, std::span<std::byte> bytes);

 private:
  int64_t reserve(int64_t bytes);

  Context& context_;
  cudaStream_t stream_;
  int64_t segment_bytes_;
  DeviceMemory pinned_;
  DeviceMemory mirror_;
  OwnedEvent arrived_;
  std::vector<OwnedEvent> segment_taken_;
  int64_t segment_ = 0;
  int64_t used_bytes_ = 0;  // Of that segment.
};

}  // namespace zrun::cuda
