#include "data/packing.h"

#include "core/error.h"

namespace zrun {

// Each node of a tree over the packs holds the largest free space below it, so first fit takes O(log n).
std::vector<Pack> pack_first_fit(std::span<const int64_t> lengths, int64_t capacity, int64_t most_samples) {
  const size_t leaves = std::bit_ceil(lengths.size());
  std::vector<int64_t> room(2 * leaves, capacity);
  std::vector<Pack> packs;
  for (int64_t position = 0; position < std::ssize(lengths); ++position) {
    const int64_t length = lengths[position];
    expect(length > 0 && length <= capacity, "a sample that fits a pack");
    size_t node = 1;
    while (node < leaves) node = room[2 * node] >= length ? 2 * node : (2 * node) + 1;
    if (node - leaves == packs.size()) packs.emplace_back();
    Pack& pack = packs[node - leaves];
    pack.push_back(position);
    room[node] = std::ssize(pack) < most_samples ? room[node] - length : 0;
    for (node /= 2; node > 0; node /= 2) room[node] = std::max(room[2 * node], room[(2 * node) + 1]);
  }
  return packs;
}

EpochPacks::EpochPacks(int64_t samples, LengthAt length_at, int64_t capacity, PackingOptions options)
    : samples_(samples), length_at_(std::move(length_at)), capacity_(capacity), options_(options) {
  for (int64_t group = 0; group < ceil_div(samples, options.group_samples); ++group) {
    pack_group(group);
    group_ends_.push_back((group == 0 ? 0 : group_ends_.back()) + std::ssize(held_));
  }
}

void EpochPacks::pack_group(int64_t group) {
  const Range positions =
      Range{0, options_.group_samples}.shifted(group * options_.group_samples).overlap({0, samples_});
  std::vector<int64_t> lengths(positions.size());
  for (int64_t i = 0; i < positions.size(); ++i) lengths[i] = length_at_(positions.begin + i);
  held_ = pack_first_fit(lengths, capacity_, options_.most_samples);
  held_group_ = group;
  for (Pack& pack : held_) {
    for (int64_t& position : pack) position += positions.begin;
  }
}

const Pack& EpochPacks::at(int64_t index) {
  const int64_t group = std::ranges::upper_bound(group_ends_, index) - group_ends_.begin();
  if (group != held_group_) pack_group(group);
  return held_.at(index - (group == 0 ? 0 : group_ends_[group - 1]));
}

}  // namespace zrun
