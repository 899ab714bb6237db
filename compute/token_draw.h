#pragma once

#include "compute/operations.h"

// op::DrawTokens for any back end. It bisects instead of sorting, so it needs no workspace, and a back end
// only has to supply one reduction.
namespace zrun {

// A sum over the tokens before `end` that weigh at least `least`.
struct TokenSum {
  int64_t end = 0;
  float least = 0;
  bool counts = false;  // Each adds 1, and not its weight.
};

// The highest threshold at which the sum still reaches `wanted`. Weights lie in [0, 2), where floats are
// ordered like their bit patterns, so the search sets one bit at a time.
template <class Add>
ZRUN_ON_ANY_DEVICE float highest_floor(TokenSum sum, double wanted, const Add& add) {
  uint32_t found = 0;
  for (uint32_t bit = 1U << 29; bit > 0; bit /= 2) {
    sum.least = std::bit_cast<float>(found | bit);
    if (add(sum) >= wanted) found |= bit;
  }
  return std::bit_cast<float>(found);
}

// add(TokenSum) works on one row's weights, of which the largest is 1, and always in the same order.
template <class Add>
ZRUN_ON_ANY_DEVICE int32_t draw_token(int64_t vocabulary, op::TokenFilter filter, int32_t draw,
                                      const Add& add) {
  TokenSum kept{vocabulary};
  double total = add(kept);
  if (std::isnan(total) || total == 0) return -1;
  if (filter.top_k > 0 && filter.top_k < vocabulary) {
    kept.least = highest_floor({vocabulary, 0, true}, static_cast<double>(filter.top_k), add);
    total = add(kept);
  }
  if (filter.top_p < 1) {
    kept.least = highest_floor(kept, total * filter.top_p, add);
    total = add(kept);
  }
  const double place = total * draw * 0x1p-31;
  Range candidates{0, vocabulary};
  while (candidates.size() > 1) {
    kept.end = candidates.begin + (candidates.size() / 2);
    candidates = add(kept) > place ? Range{candidates.begin, kept.end} : Range{kept.end, candidates.end};
  }
  return static_cast<int32_t>(candidates.begin);
}

}  // namespace zrun
