#pragma once

#include <string_view>

#include "core/numbers.h"

// Random numbers are pure functions of a key and a counter, so they do not depend on which rank or thread
// asks, and a checkpoint has no generator to save. Changing anything here changes every run's results.
namespace zrun {

enum class RandomPurpose : uint64_t {
  initial_weights = 1,
  rounding = 2,
  validation_split = 3,
  shuffle = 4,
  gradient_rounding = 5,
  dropout = 6,
  sampling = 7
};

// SplitMix64's output function.
constexpr uint64_t mix64(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31);
}

// MurmurHash3's finalizer. 32-bit multiplications vectorise on every processor; 64-bit ones do not.
constexpr uint32_t mix32(uint32_t value) {
  value = (value ^ (value >> 16)) * 0x85ebca6bU;
  value = (value ^ (value >> 13)) * 0xc2b2ae35U;
  return value ^ (value >> 16);
}

constexpr uint64_t extend_key(uint64_t key, uint64_t part) { return mix64(key + 0x9e3779b97f4a7c15U) ^ part; }

constexpr uint64_t random_key(uint64_t seed, RandomPurpose purpose, int64_t step = 0,
                              std::string_view tensor_name = {}) {
  uint64_t key = extend_key(extend_key(seed, static_cast<uint64_t>(purpose)), static_cast<uint64_t>(step));
  for (const char letter : tensor_name) key = extend_key(key, static_cast<unsigned char>(letter));
  return mix64(extend_key(key, 0));
}

struct RandomBits {
  uint32_t first;
  uint32_t second;
};

// Counters are 32 bits wide, which bounds the elements of one tensor.
constexpr int64_t max_tensor_elements = int64_t{1} << 32;

constexpr RandomBits random_bits(uint64_t key, uint32_t counter) {
  const auto low = static_cast<uint32_t>(key);
  const auto high = static_cast<uint32_t>(key >> 32);
  const uint32_t mixed = mix32(counter + low);
  return {mix32(mixed ^ high), mix32(mixed + high + 0x9e3779b9U)};
}

}  // namespace zrun
