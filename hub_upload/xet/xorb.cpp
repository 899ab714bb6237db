#include "hub_upload/xet/xorb.h"

#include <lz4.h>

#include <array>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/numbers.h"

namespace zrun::xet {
namespace {

// The magic number; independent blocks without checksums; at most 256 KiB each; this header's checksum.
constexpr std::array<std::uint8_t, 7> frame_header{0x04, 0x22, 0x4d, 0x18, 0x60, 0x50, 0xfb};
constexpr uint32_t stored_flag = 1U << 31;
constexpr uint32_t end_mark = 0;

template <class Value>
std::byte* put(std::byte* out, const Value& value) {
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

int64_t compress(std::span<const std::byte> bytes, std::byte* out) {
  // A fresh stream hashes 5 bytes where LZ4_compress_default hashes 4, so exponents get fewer, longer
  // matches.
  LZ4_stream_t stream;
  LZ4_initStream(&stream, sizeof stream);
  const auto size = static_cast<int>(bytes.size());
  const int compressed = LZ4_compress_fast_continue(&stream, reinterpret_cast<const char*>(bytes.data()),
                                                    reinterpret_cast<char*>(out), size, size, 1);
  return compressed > 0 ? compressed : size;
}

// Writes an LZ4 frame of independent blocks. Unlike with liblz4's frames, a block can be stored untried.
class Lz4Frame {
 public:
  // Enough for a frame of up to four blocks.
  static constexpr int64_t room_for(int64_t bytes) { return bytes + 32; }

  explicit Lz4Frame(std::span<std::byte> room) : begin_(room.data()), end_(put(begin_, frame_header)) {}

  // Takes up to 256 KiB, and stores them as they are unless they shrink. Returns their size in the frame.
  int64_t add_block(std::span<const std::byte> bytes, bool try_compression = true) {
    if (bytes.empty()) return 0;  // Some decoders take an empty block for the end.
    std::byte* const payload = end_ + sizeof(uint32_t);
    const int64_t size = try_compression ? compress(bytes, payload) : std::ssize(bytes);
    const bool stored = size == std::ssize(bytes);
    if (stored) std::memcpy(payload, bytes.data(), bytes.size());
    end_ = put(end_, static_cast<uint32_t>(size) | (stored ? stored_flag : 0)) + size;
    return size;
  }

  std::span<const std::byte> finish() { return {begin_, put(end_, end_mark)}; }

 private:
  std::byte* begin_;
  std::byte* end_;
};

constexpr int64_t header_bytes = 8;
constexpr int64_t probe_bytes = 8 * kibi;
constexpr int chunks_per_probe = 8;

enum class Scheme : uint64_t { plain = 0, lz4 = 1, grouped_lz4 = 2 };

struct Payload {
  Scheme scheme;
  std::span<const std::byte> bytes;
};

// Tries every scheme on a sample now and then, and gives the winner the chunks that follow.
class ChunkCompressor {
 public:
  // `offset` counts from the xorb's first byte. The payload is valid until the next call.
  Payload compress(std::span<const std::byte> chunk, size_t offset) {
    if (chunks_until_probe_ == 0) probe(chunk, offset);
    --chunks_until_probe_;
    if (scheme_ == Scheme::plain) return {Scheme::plain, chunk};

    Lz4Frame frame(room_->frame);
    if (scheme_ == Scheme::lz4) {
      frame.add_block(chunk);
    } else {
      for (const auto group : group_bytes(chunk, room_->groups)) {
        frame.add_block(group, group_shrinks_[offset++ % 4]);
      }
    }
    const std::span<const std::byte> compressed = frame.finish();
    if (compressed.size() < chunk.size()) return {scheme_, compressed};
    chunks_until_probe_ = 0;
    return {Scheme::plain, chunk};
  }

 private:
  void probe(std::span<const std::byte> chunk, size_t offset) {
    const size_t size = std::min<size_t>(chunk.size(), probe_bytes);
    const size_t start = (chunk.size() - size) / 2;
    const auto sample = chunk.subspan(start, size);
    offset += start;

    int64_t grouped_size = 0;
    for (const auto group : group_bytes(sample, room_->groups)) {
      const int64_t group_size = trial_size(group);
      group_shrinks_[offset++ % 4] = group_size < std::ssize(group);
      grouped_size += group_size;
    }
    const int64_t whole_size = trial_size(sample);
    if (grouped_size < whole_size) {
      scheme_ = Scheme::grouped_lz4;
    } else {
      scheme_ = whole_size < std::ssize(sample) ? Scheme::lz4 : Scheme::plain;
    }
    chunks_until_probe_ = chunks_per_probe;
  }

  // A saving of under a 32nd is not worth its time, and counts as none.
  int64_t trial_size(std::span<const std::byte> bytes) {
    const int64_t size = std::ssize(bytes);
    const int64_t compressed = Lz4Frame(room_->frame).add_block(bytes);
    return compressed < size - size / 32 ? compressed : size;
  }

  struct Room {
    std::array<std::byte, max_chunk_bytes> groups;
    std::array<std::byte, Lz4Frame::room_for(max_chunk_bytes)> frame;
  };
  std::unique_ptr<Room> room_ = std::make_unique_for_overwrite<Room>();
  Scheme scheme_ = Scheme::plain;
  // By offset in the xorb modulo 4, because chunks start anywhere within a float.
  std::array<bool, 4> group_shrinks_{};
  int chunks_until_probe_ = 0;
};

}  // namespace

int64_t encode_xorb_in_place(std::span<std::byte> buffer, std::span<const Chunk> chunks) {
  // No payload is longer than its chunk, so this keeps the output behind the bytes yet to be read.
  expect(std::ssize(chunks) * header_bytes <= xorb_headroom_bytes, "headroom for every chunk's header");
  ChunkCompressor compressor;
  int64_t read = xorb_headroom_bytes;
  int64_t written = 0;
  for (const Chunk& chunk : chunks) {
    expect(chunk.size > 0 && chunk.size <= max_chunk_bytes, "chunks of a legal size");
    expect(read + chunk.size <= std::ssize(buffer), "the buffer to hold every chunk");
    const Payload payload = compressor.compress(buffer.subspan(read, chunk.size), read - xorb_headroom_bytes);
    const uint64_t header = uint64_t{payload.bytes.size()} << 8 |
                            static_cast<uint64_t>(payload.scheme) << 32 |
                            static_cast<uint64_t>(chunk.size) << 40;
    std::memcpy(&buffer[written], &header, header_bytes);
    std::memmove(&buffer[written + header_bytes], payload.bytes.data(), payload.bytes.size());
    read += chunk.size;
    written += header_bytes + std::ssize(payload.bytes);
  }
  return written;
}

}  // namespace zrun::xet
