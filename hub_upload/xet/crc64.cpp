// Boost's table alone would double the processor time of an upload. So carry-less multiplication first folds
// the bytes into one block with the same remainder, and Boost takes that block and the tail.
#include "hub_upload/xet/hashes.h"

#include <array>
#include <boost/crc.hpp>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hub_upload/xet/crc64.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zrun::xet::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Returns how many of the bytes the 16 words of `block` now stand for.
size_t fold_blocks([[maybe_unused]] const uint8_t* bytes, [[maybe_unused]] size_t size,
                   [[maybe_unused]] const uint64_t* factors, [[maybe_unused]] uint64_t* block) {
#if HWY_TARGET == HWY_SCALAR
  return 0;
#else
  constexpr size_t block_bytes = 128;
  constexpr hn::Full128<uint64_t> words;
  constexpr hn::Full128<uint8_t> octets;
  if (size < block_bytes) return 0;
  hwy::CopyBytes<block_bytes>(bytes, block);
  block[0] = ~block[0];  // The initial value.
  const auto factor = hn::LoadU(words, factors);
  size_t offset = block_bytes;
  for (; offset + block_bytes <= size; offset += block_bytes) {
    for (size_t word = 0; word < block_bytes / 8; word += 2) {
      const auto earlier = hn::LoadU(words, block + word);
      const auto next = hn::BitCast(words, hn::LoadU(octets, bytes + offset + (8 * word)));
      hn::StoreU(hn::Xor3(hn::CLMulLower(earlier, factor), hn::CLMulUpper(earlier, factor), next), words,
                 block + word);
    }
  }
  return offset;
#endif
}

}  // namespace
}  // namespace zrun::xet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::xet {
namespace {

// From the NVM Express NVM Command Set Specification.
constexpr uint64_t polynomial = 0xad93d23594c93659;
constexpr uint64_t reflected_polynomial = 0x9a6c9329ac4bc9b5;

// x to this power, modulo the polynomial, with the highest coefficient in bit 0.
constexpr uint64_t power_of_x(int exponent) {
  uint64_t value = uint64_t{1} << 63U;
  for (int i = 0; i < exponent; ++i) value = (value >> 1U) ^ ((value & 1U) == 0 ? 0 : reflected_polynomial);
  return value;
}

}  // namespace

HWY_EXPORT(fold_blocks);

uint64_t crc64_nvme(std::span<const std::byte> bytes) {
  // They move two words on by the 1,024 bits of a block. A product of reflected words gains one x by itself.
  static constexpr std::array factors{power_of_x(1024 + 63), power_of_x(1024 - 1)};
  std::array<uint64_t, 16> block{};
  const size_t folded = HWY_DYNAMIC_DISPATCH(fold_blocks)(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                          bytes.size(), factors.data(), block.data());
  boost::crc_optimal<64, polynomial, 0, UINT64_MAX, true, true> crc(folded == 0 ? UINT64_MAX : 0);
  if (folded > 0) crc.process_bytes(block.data(), sizeof block);
  crc.process_bytes(bytes.data() + folded, bytes.size() - folded);
  return crc.checksum();
}

}  // namespace zrun::xet
#endif
