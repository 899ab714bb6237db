#include "model/rope.h"

#include <cmath>
#include <numbers>

namespace zrun {
namespace {

double frequency(const RopeSpec& rope, int64_t pair, int64_t head_size) {
  const double plain = std::pow(rope.theta, -2 * static_cast<double>(pair) / static_cast<double>(head_size));
  if (!rope.bands) return plain / rope.factor;
  const auto [low, high, original_length] = *rope.bands;
  const double turns = original_length * plain / (2 * std::numbers::pi);
  if (turns >= high) return plain;
  const double kept = turns <= low ? 0 : (turns - low) / (high - low);
  return plain * (kept + ((1 - kept) / rope.factor));
}

}  // namespace

std::vector<float> rope_table(const RopeSpec& rope, int64_t head_size, int64_t positions) {
  const int64_t half = head_size / 2;
  std::vector<float> frequencies(half);
  for (int64_t pair = 0; pair < half; ++pair) {
    frequencies[pair] = static_cast<float>(frequency(rope, pair, head_size));
  }

  std::vector<float> table(positions * head_size);
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t pair = 0; pair < half; ++pair) {
      // In fp32, because that is the angle which the model will see in transformers.
      const float angle = static_cast<float>(position) * frequencies[pair];
      table[(position * head_size) + pair] = std::cos(angle);
      table[(position * head_size) + half + pair] = std::sin(angle);
    }
  }
  return table;
}

}  // namespace zrun
