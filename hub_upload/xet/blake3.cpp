// BLAKE3 hashes 1 KiB leaves and then pairs of hashes, up to a root. The nodes of one level are independent,
// so each vector lane takes one.

#include "hub_upload/xet/hashes.h"

#include <hwy/cache_control.h>

#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "hub_upload/xet/blake3.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace zrun::xet::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Words = hn::CappedTag<uint32_t, 16>;
using Vector = hn::Vec<Words>;
using State = std::array<Vector, 16>;
using Block = std::array<Vector, 16>;
using Digest = std::array<uint32_t, 8>;

constexpr Words words;
constexpr size_t lanes = hn::MaxLanes(words);
constexpr size_t block_bytes = 64;
constexpr size_t leaf_bytes = 1024;

// From the BLAKE3 specification (CC0).
constexpr std::array<uint32_t, 4> initial_words{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a};
constexpr std::array<size_t, 16> permutation{2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8};
constexpr uint32_t leaf_start_flag = 1;
constexpr uint32_t leaf_end_flag = 2;
constexpr uint32_t parent_flag = 4;
constexpr uint32_t root_flag = 8;
constexpr uint32_t keyed_flag = 16;

constexpr auto word_order_by_round = [] {
  std::array<std::array<size_t, 16>, 7> order{};
  for (size_t round = 0; round < order.size(); ++round) {
    for (size_t i = 0; i < 16; ++i) order[round][i] = round == 0 ? i : order[round - 1][permutation[i]];
  }
  return order;
}();

template <int Bits>
HWY_INLINE Vector rotate_right(Vector value) {
  // One byte shuffle replaces two shifts and an or. AVX-512 can rotate, and SSE2 cannot shuffle bytes.
  if constexpr (Bits % 8 == 0 && HWY_TARGET > HWY_AVX3 && HWY_TARGET != HWY_SSE2) {
    constexpr uint32_t first = std::rotr(0x03020100U, Bits);
    constexpr uint32_t step = 0x04040404;
    const Vector order =
        hn::Dup128VecFromValues(words, first, first + step, first + 2 * step, first + 3 * step);
    return hn::TableLookupBytes(value, order);
  } else {
    return hn::RotateRight<Bits>(value);
  }
}

// The state alone would fill AVX2's 16 registers. Left to choose, GCC spills words that are needed at once.
HWY_INLINE void keep_in_memory([[maybe_unused]] Vector& value) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("" : "+m"(value.raw));
#endif
}

HWY_INLINE void mix_third_row(Vector& b, Vector& c, Vector d) {
  c = hn::Add(c, d);
  b = hn::Xor(b, c);
  keep_in_memory(c);
}

// Half of the function G on all four columns (Slant 0) or diagonals (Slant 1). Going through the four step
// by step keeps independent instructions next to each other.
template <size_t Round, size_t Slant, size_t Half, size_t... I>
HWY_INLINE void mix(State& state, const Block& block, std::index_sequence<I...> /*columns*/) {
  constexpr auto& order = word_order_by_round[Round];
  constexpr std::array b{4 + (I + Slant) % 4 ...};
  constexpr std::array c{8 + (I + 2 * Slant) % 4 ...};
  constexpr std::array d{12 + (I + 3 * Slant) % 4 ...};
  ((state[I] = hn::Add(state[I], block[order[8 * Slant + 2 * I + Half]])), ...);
  ((state[I] = hn::Add(state[I], state[b[I]])), ...);
  ((state[d[I]] = rotate_right<(Half == 0 ? 16 : 8)>(hn::Xor(state[d[I]], state[I]))), ...);
  (mix_third_row(state[b[I]], state[c[I]], state[d[I]]), ...);
  ((state[b[I]] = rotate_right<(Half == 0 ? 12 : 7)>(state[b[I]])), ...);
}

template <size_t... Step>
HWY_INLINE void run_rounds(State& state, const Block& block, std::index_sequence<Step...> /*steps*/) {
  (mix<Step / 4, Step / 2 % 2, Step % 2>(state, block, std::make_index_sequence<4>()), ...);
}

// 16 bytes from every fourth node. Loading them into place saves the shuffles that cross 128-bit blocks.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const std::byte* first, size_t node_bytes) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::BitCast(tag, hn::LoadU(hn::Full128<uint8_t>(), reinterpret_cast<const uint8_t*>(first)));
  } else {
    constexpr hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, first + hn::MaxLanes(half) * node_bytes, node_bytes),
                       load_quads(half, first, node_bytes));
  }
}

// Word i of every node's block goes to block[i].
HWY_INLINE void load_transposed(const std::byte* first, size_t node_bytes, Block& block) {
  constexpr hn::Repartition<uint64_t, Words> pairs;
  for (size_t word = 0; word < 16; word += 4) {
    const std::byte* from = first + 4 * word;
    const Vector row0 = load_quads(words, from, node_bytes);
    const Vector row1 = load_quads(words, from + node_bytes, node_bytes);
    const Vector row2 = load_quads(words, from + 2 * node_bytes, node_bytes);
    const Vector row3 = load_quads(words, from + 3 * node_bytes, node_bytes);
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(words, row0, row1));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(words, row2, row3));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(words, row0, row1));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(words, row2, row3));
    block[word] = hn::BitCast(words, hn::InterleaveLower(pairs, low01, low23));
    block[word + 1] = hn::BitCast(words, hn::InterleaveUpper(pairs, low01, low23));
    block[word + 2] = hn::BitCast(words, hn::InterleaveLower(pairs, high01, high23));
    block[word + 3] = hn::BitCast(words, hn::InterleaveUpper(pairs, high01, high23));
  }
}

// What tells leaves from parents, and the root from the rest.
struct NodeKind {
  size_t bytes;
  uint32_t first_block_flags;
  uint32_t last_block_flags;
  uint32_t counter_mask;
};

constexpr NodeKind leaf{leaf_bytes, leaf_start_flag, leaf_end_flag, ~0U};
constexpr NodeKind only_leaf{leaf_bytes, leaf_start_flag, leaf_end_flag | root_flag, 0};
constexpr NodeKind parent{block_bytes, parent_flag, 0, 0};
constexpr NodeKind root_parent{block_bytes, parent_flag, root_flag, 0};

// The processor's own prefetcher does not follow the lanes' strides.
HWY_INLINE void prefetch_part(std::span<const std::byte> bytes, size_t begin, size_t size) {
  if (begin + size > bytes.size()) return;
  for (size_t line = 0; line < size; line += 64) hwy::Prefetch(&bytes[begin + line]);
}

// Hashes the first nodes of `bytes`, one in each lane. Shorter input must be followed by zeros for all lanes.
// `first_index` is a multiple of the lanes, so counting on from it never carries into the upper word.
void hash_batch(const Digest& key, const NodeKind& kind, std::span<const std::byte> bytes,
                uint64_t first_index, std::span<Digest> digests) {
  const size_t size = std::min(bytes.size(), lanes * kind.bytes);
  std::array<Vector, 8> chain;
  for (size_t i = 0; i < 8; ++i) chain[i] = hn::Set(words, key[i]);
  const Vector counter_mask = hn::Set(words, kind.counter_mask);
  const Vector whole_block = hn::Set(words, block_bytes);
  const Vector node_bytes = hn::Set(words, static_cast<uint32_t>(kind.bytes));
  const Vector end = hn::Set(words, static_cast<uint32_t>(size));
  Vector left = hn::Min(hn::Sub(end, hn::Min(end, hn::Mul(hn::Iota(words, 0), node_bytes))), node_bytes);
  auto unfinished = hn::FirstN(words, lanes);

  for (size_t offset = 0; offset == 0 || offset < std::min(size, kind.bytes); offset += block_bytes) {
    prefetch_part(bytes, size + lanes * offset, lanes * block_bytes);
    Block block;
    load_transposed(bytes.data() + offset, kind.bytes, block);
    const auto continues = hn::Gt(left, whole_block);
    State state;
    for (size_t i = 0; i < 8; ++i) state[i] = chain[i];
    for (size_t i = 0; i < 4; ++i) state[8 + i] = hn::Set(words, initial_words[i]);
    state[12] = hn::And(hn::Iota(words, static_cast<uint32_t>(first_index)), counter_mask);
    state[13] = hn::And(hn::Set(words, static_cast<uint32_t>(first_index >> 32)), counter_mask);
    state[14] = hn::Min(left, whole_block);
    state[15] = hn::Or(hn::Set(words, keyed_flag | (offset == 0 ? kind.first_block_flags : 0)),
                       hn::IfThenZeroElse(continues, hn::Set(words, kind.last_block_flags)));
    left = hn::Sub(left, state[14]);
    run_rounds(state, block, std::make_index_sequence<4 * word_order_by_round.size()>());
    for (size_t i = 0; i < 8; ++i) {
      chain[i] = hn::IfThenElse(unfinished, hn::Xor(state[i], state[8 + i]), chain[i]);
    }
    unfinished = continues;
  }

  std::array<std::array<uint32_t, lanes>, 8> transposed;
  for (size_t i = 0; i < 8; ++i) hn::StoreU(chain[i], words, transposed[i].data());
  for (size_t lane = 0; lane < digests.size(); ++lane) {
    for (size_t i = 0; i < 8; ++i) digests[lane][i] = transposed[i][lane];
  }
}

// Returns the number of digests, which may overwrite `bytes`.
size_t hash_level(const Digest& key, const NodeKind& kind, std::span<const std::byte> bytes,
                  uint64_t first_index, std::span<Digest> digests) {
  const size_t batch_bytes = lanes * kind.bytes;
  size_t count = 0;
  for (; bytes.size() >= batch_bytes; bytes = bytes.subspan(batch_bytes), count += lanes) {
    hash_batch(key, kind, bytes, first_index + count, digests.subspan(count, lanes));
  }
  if (bytes.empty() && count > 0) return count;

  std::array<std::byte, lanes * leaf_bytes> padded;
  std::fill(std::ranges::copy(bytes, padded.data()).out, padded.data() + batch_bytes, std::byte{0});
  const size_t rest = std::max<size_t>(1, (bytes.size() + kind.bytes - 1) / kind.bytes);
  hash_batch(key, kind, {padded.data(), bytes.size()}, first_index + count, digests.subspan(count, rest));
  return count + rest;
}

Digest hash_subtree(const Digest& key, std::span<const std::byte> bytes, uint64_t first_leaf, bool is_root) {
  std::array<Digest, 128> level;  // Enough for the largest Xet chunk.
  size_t count = 2;
  if (bytes.size() > level.size() * leaf_bytes) {
    const size_t left_bytes = std::bit_floor(bytes.size() - 1);
    level[0] = hash_subtree(key, bytes.first(left_bytes), first_leaf, false);
    level[1] = hash_subtree(key, bytes.subspan(left_bytes), first_leaf + left_bytes / leaf_bytes, false);
  } else {
    count =
        hash_level(key, is_root && bytes.size() <= leaf_bytes ? only_leaf : leaf, bytes, first_leaf, level);
  }
  while (count > 1) {
    const size_t pairs = count / 2;
    const auto children = std::as_bytes(std::span(level).first(2 * pairs));
    hash_level(key, is_root && count == 2 ? root_parent : parent, children, 0, level);
    if (count % 2 == 1) level[pairs] = level[count - 1];
    count -= pairs;
  }
  return level[0];
}

}  // namespace
}  // namespace zrun::xet::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace zrun::xet {

HWY_EXPORT(hash_subtree);

std::array<std::byte, 32> keyed_blake3(const Blake3Key& key, std::span<const std::byte> bytes) {
  const auto key_words = std::bit_cast<std::array<uint32_t, 8>>(key);
  return std::bit_cast<std::array<std::byte, 32>>(
      HWY_DYNAMIC_DISPATCH(hash_subtree)(key_words, bytes, 0, true));
}

}  // namespace zrun::xet
#endif
