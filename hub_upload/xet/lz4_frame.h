#pragma once

#include <span>

#include "core/numbers.h"

namespace zrun::xet {

// Writes an LZ4 frame of independent blocks. Unlike with liblz4's frames, a block can be stored untried.
class Lz4Frame {
 public:
  // Enough for a frame of up to four blocks.
  static constexpr int64_t room_for(int64_t bytes) { return bytes + 32; }

  explicit Lz4Frame(std::span<std::byte> room);

  // Takes up to 256 KiB, and stores them as they are unless they shrink. Returns their size in the frame.
  int64_t add_block(std::span<const std::byte> bytes, bool try_compression = true);

  std::span<const std::byte> finish();

 private:
  std::byte* begin_;
  std::byte* end_;
};

}  // namespace zrun::xet
