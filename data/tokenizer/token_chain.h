#pragma once

#include <cstdint>
#include <vector>

namespace zrun {

// The tokens of a run while they merge. Each stays at the place where it began, and covers the places of
// those that it took in. The first and last of these hold minus its length, so the links take no memory.
class TokenChain {
 public:
  void reset(size_t most_places) {
    cells_.clear();
    cells_.reserve(most_places);
  }
  void append(int32_t id) { cells_.push_back(id); }

  int32_t places() const { return static_cast<int32_t>(cells_.size()); }
  int32_t id(int32_t place) const { return cells_[place]; }

  // `places()` after the last token.
  int32_t next(int32_t place) const { return place + (place + 1 < places() ? length_at(place + 1) : 1); }
  // Not for the first token.
  int32_t previous(int32_t place) const { return place - length_at(place - 1); }

  void merge_with_next(int32_t place, int32_t merged_id) {
    const int32_t end = next(next(place));
    cells_[place] = merged_id;
    cells_[place + 1] = cells_[end - 1] = place - end;
  }

 private:
  int32_t length_at(int32_t place) const { return cells_[place] < 0 ? -cells_[place] : 1; }

  std::vector<int32_t> cells_;
};

}  // namespace zrun
