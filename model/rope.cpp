#include "model/rope.h"

#include <cmath>
#include <numbers>

namespace zrun {
namespace {

double frequency(const RopeSpec& rope, int64_t pair, int64_t channels) {
  const double base = std::pow(rope.theta, -2 * static_cast<double>(pair) / static_cast<double>(channels));
  if (!rope.bands) return base / rope.factor;
  const auto [low, high, original_length] = *rope.bands;
  const double rotations = original_length * base / (2 * std::numbers::pi);
  if (rotations >= high) return base;
  const double unscaled_share = rotations <= low ? 0 : (rotations - low) / (high - low);
  return base * (unscaled_share + ((1 - unscaled_share) / rope.factor));
}

}  // namespace

std::vector<float> RopeTable::values(int64_t positions) const {
  const int64_t half = channels / 2;
  std::vector<float> frequencies(half);
  for (int64_t pair = 0; pair < half; ++pair) {
    frequencies[pair] = static_cast<float>(frequency(rope, pair, channels));
  }

  std::vector<float> table(positions * channels);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t pair = 0; pair < half; ++pair) {
      // In fp32, so that the model trains on the same rounded angle that transformers will compute.
      const float angle = static_cast<float>(position) * frequencies[pair];
      table[(position * channels) + pair] = std::cos(angle);
      table[(position * channels) + half + pair] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace zrun
