#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <ranges>
#include <utility>
#include <vector>

#include "core/numbers.h"
#include "data/tokenizer/integer_map.h"

namespace zrun {

// The rank of the merge that each place of a run offers, below a tree of the least ranks. Unlike a heap, it
// keeps no outdated entries, takes 4 bytes a place, and serves neighbouring merges from the same cache lines.
class MergeQueue {
 public:
  static constexpr int32_t no_merge = std::numeric_limits<int32_t>::max();
  struct Merge {
    int32_t place;
    int32_t rank;
  };

  void reset(int32_t places) {
    level_starts_.clear();
    int64_t nodes = 0;
    for (root_entries_ = places; root_entries_ > std::ssize(root_); nodes += root_entries_) {
      level_starts_.push_back(nodes);
      root_entries_ = ceil_div(root_entries_, width);
    }
    std::fill_n(root_.begin(), root_entries_, no_merge);
    Node vacant;
    vacant.fill(no_merge);
    nodes_.assign(nodes, vacant);
  }

  void set(int32_t place, int32_t rank) {
    for (const int64_t start : level_starts_) {
      Node& node = nodes_[start + place / width];
      if (std::exchange(node[place % width], rank) == rank) return;
      for (const int32_t other : node) rank = std::min(rank, other);
      place /= width;
    }
    root_[place] = rank;
  }

  // Returns the leftmost merge among those with the lowest rank.
  std::optional<Merge> first() const {
    uint64_t least = pair_key(no_merge, 0);
    for (int32_t entry = 0; entry < root_entries_; ++entry) {
      least = std::min(least, pair_key(root_[entry], entry));
    }
    Merge merge{.place = static_cast<int32_t>(least), .rank = static_cast<int32_t>(least >> 32)};
    if (merge.rank == no_merge) return std::nullopt;
    for (const int64_t start : std::views::reverse(level_starts_)) {
      const Node& node = nodes_[start + merge.place];
      const auto entry = static_cast<int32_t>(std::ranges::find(node, merge.rank) - node.begin());
      merge.place = merge.place * width + entry;
    }
    return merge;
  }

 private:
  static constexpr int32_t width = 16;
  using Node = std::array<int32_t, width>;

  // Most runs fit in the root, where a search is quicker than keeping a tree up to date.
  std::array<int32_t, 64> root_{};
  int64_t root_entries_ = 0;
  std::vector<Node> nodes_;
  std::vector<int64_t> level_starts_;  // From the places' own ranks upwards.
};

}  // namespace zrun
