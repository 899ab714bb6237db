#include "data/length_groups.h"

#include <algorithm>

namespace zrun {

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
