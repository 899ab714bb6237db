#include "hub_upload/xet/lz4_frame.h"

#include <lz4.h>

#include <array>
#include <cstring>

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

}  // namespace

Lz4Frame::Lz4Frame(std::span<std::byte> room) : begin_(room.data()), end_(put(begin_, frame_header)) {}

int64_t Lz4Frame::add_block(std::span<const std::byte> bytes, bool try_compression) {
  if (bytes.empty()) return 0;  // Some decoders take an empty block for the end.
  std::byte* const payload = end_ + sizeof(uint32_t);
  const int64_t size = try_compression ? compress(bytes, payload) : std::ssize(bytes);
  const bool stored = size == std::ssize(bytes);
  if (stored) std::memcpy(payload, bytes.data(), bytes.size());
  end_ = put(end_, static_cast<uint32_t>(size) | (stored ? stored_flag : 0)) + size;
  return size;
}

std::span<const std::byte> Lz4Frame::finish() { return {begin_, put(end_, end_mark)}; }

}  // namespace zrun::xet
