#pragma once

#include "checkpoint/weight_files.h"

// Digests of all of a model's weights, whatever files they lie in.
namespace zrun {

struct TensorDigest {
  std::string exact;    // The SHA-256 of its bytes.
  std::string rounded;  // The SHA-256 of its values rounded to bf16, so a bf16 copy has the same one.
  bool is_finite = true;
};

// The floating-point tensors, in the order of their names. Saving a model again may add or drop rope's
// frequencies, so those are left out.
std::vector<std::string> digested_tensors(const WeightFiles& model);

// Throws an InputError if the tensor fails a CRC. Any thread may call it.
TensorDigest digest_tensor(const WeightFiles& model, const std::string& name);

// In hex, from the digests of digested_tensors(). A tied head counts once, whether or not it is stored twice.
std::string model_digest(std::span<const std::string> names, std::span<const TensorDigest> digests);

// Whether every magnitude is below 2 to the power of `exponent`. For bf16 or fp32.
bool all_below(int exponent, DType type, std::span<const std::byte> bytes);

inline bool all_finite(DType type, std::span<const std::byte> bytes) { return all_below(128, type, bytes); }
inline bool all_finite(std::span<const float> values) {
  return all_finite(DType::f32, std::as_bytes(values));
}

}  // namespace zrun
