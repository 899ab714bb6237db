#include "checkpoint/weight_digest.h"

#include <cstring>

#include "core/hash.h"

namespace zrun {

std::vector<std::string> digested_tensors(const WeightFiles& model) {
  std::vector<std::string> names = model.names();
  std::erase_if(names, [&](const std::string& name) {
    return model.find(name)->type.value_or(DType::i32) == DType::i32 || name.ends_with("inv_freq");
  });
  return names;
}

TensorDigest digest_tensor(const WeightFiles& model, const std::string& name) {
  model.check_crc(name);
  const StoredTensor& stored = *model.find(name);
  const DType type = stored.type.value_or(DType::i32);
  Sha256 exact;
  Sha256 rounded;
  bool is_finite = true;
  std::vector<std::byte> bytes;
  std::vector<float> values;
  for_each_chunk({0, stored.bytes.size()}, mebi, [&](Range piece) {
    bytes.resize(piece.size());
    model.read_bytes(name, piece.begin, bytes);
    exact.update(bytes);
    if (type != DType::bf16) {
      values.resize(piece.size() / element_bytes(type));
      decode_floats(type, bytes, values);
      bytes.resize(stored_bytes(DType::bf16, std::ssize(values)));
      encode_floats(DType::bf16, values, bytes);
      rounded.update(bytes);
    }
    is_finite = is_finite && all_finite(DType::bf16, bytes);
  });
  const std::string of_bytes = exact.finish();
  return {of_bytes, type == DType::bf16 ? of_bytes : rounded.finish(), is_finite};
}

std::string model_digest(std::span<const std::string> names, std::span<const TensorDigest> digests) {
  Sha256 digest;
  for (size_t i = 0; i < names.size(); ++i) {
    const bool repeats = names[i] == "lm_head.weight" &&
                         std::ranges::count(digests, digests[i].rounded, &TensorDigest::rounded) > 1;
    if (!repeats) digest.update(bytes_of(digests[i].rounded));
  }
  return to_hex(digest.finish());
}

// Eight bytes at a time: the addition makes an exponent that is too large carry into its sign bit.
bool all_below(int exponent, DType type, std::span<const std::byte> bytes) {
  const uint64_t signs = type == DType::bf16 ? 0x8000'8000'8000'8000 : 0x8000'0000'8000'0000;
  const uint64_t ones = signs >> 8;
  uint64_t carries = 0;
  const auto add = [&](size_t first, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[first], count);
    carries |= (word & (signs - ones)) + ones * (129 - exponent);
  };
  const size_t rest = bytes.size() % sizeof(uint64_t);
  for (size_t first = 0; first < bytes.size() - rest; first += sizeof(uint64_t)) add(first, sizeof(uint64_t));
  if (rest > 0) add(bytes.size() - rest, rest);
  return (carries & signs) == 0;
}

}  // namespace zrun
