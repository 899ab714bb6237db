#include "data/sample_order.h"

#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace zrun {

// A Feistel network permutes a power-of-four range; applying it until the result is in range permutes that.
int64_t permute(int64_t index, int64_t size, uint64_t key) {
  constexpr uint64_t rounds = 8;
  constexpr int least_half_bits = 4;  // Narrower halves mix poorly.
  const int half_bits = std::max<int>((std::bit_width(static_cast<uint64_t>(size)) + 1) / 2, least_half_bits);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < rounds; ++round) {
      const uint64_t low = value & mask;
      value = (low << half_bits) | ((value >> half_bits) ^ (mix64(key + (round << 32) + low) & mask));
    }
  } while (std::cmp_greater_equal(value, size));
  return static_cast<int64_t>(value);
}

SampleOrder::SampleOrder(int64_t samples, double validation_size, uint64_t seed, bool shuffle)
    : samples_(samples),
      validation_samples_(ceil_share(validation_size, validation_size < 1 ? samples : 1)),
      seed_(seed),
      shuffle_(shuffle) {
  if (training_samples() <= 0) {
    throw InputError("val_set_size {} leaves none of the {} to train on; lower it", validation_size,
                     format_count(samples, "sample"));
  }
}

int64_t SampleOrder::split_sample(int64_t position) const {
  return shuffle_ ? permute(position, samples_, random_key(seed_, RandomPurpose::validation_split))
                  : position;
}

int64_t SampleOrder::training_sample(int64_t epoch, int64_t position) const {
  if (!shuffle_) return position;
  return split_sample(
      permute(position, training_samples(), random_key(seed_, RandomPurpose::shuffle, epoch)));
}

LengthGroups::LengthGroups(int64_t samples, LengthAt length_at, int64_t batch_size)
    : samples_(samples),
      length_at_(std::move(length_at)),
      group_samples_(batch_size * std::clamp<int64_t>(samples / (4 * batch_size), 1, 50)) {
  int64_t longest = 0;
  for (int64_t position = 0; position < samples; ++position) {
    if (const int64_t length = length_at_(position); length > longest) {
      longest = length;
      longest_group_ = position / group_samples_;
    }
  }
}

const std::vector<int64_t>& LengthGroups::sorted_group(int64_t group) {
  if (group == held_group_) return held_;
  const Range positions = Range{0, group_samples_}.shifted(group * group_samples_).overlap({0, samples_});
  std::vector<std::pair<int64_t, int64_t>> by_length;
  for (int64_t position = positions.begin; position < positions.end; ++position) {
    by_length.emplace_back(-length_at_(position), position);
  }
  std::ranges::sort(by_length);
  held_.clear();
  for (const auto& entry : by_length) held_.push_back(entry.second);
  held_group_ = group;
  return held_;
}

int64_t LengthGroups::at(int64_t position) {
  if (position == 0) return sorted_group(longest_group_).front();
  if (position == longest_group_ * group_samples_) return sorted_group(0).front();
  return sorted_group(position / group_samples_).at(position % group_samples_);
}

}  // namespace zrun
