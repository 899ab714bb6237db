#pragma once

#include "runtime/session/planning/capacity.h"

namespace zrun {

// Implements micro_batch_size: auto. Returns 1 if nothing fits. If one sample fits only in tiles, and the
// config leaves tiled_mlp open, this turns it on in `chosen`.
int64_t choose_micro_batch_size(RunShape& chosen, const Capacity& capacity);

// One way to make a run fit.
struct Remedy {
  std::vector<std::string> flags;
  int ranks = 1;
  int64_t device_bytes = 0;
  std::vector<std::string_view> costs;

  std::string describe(int present_ranks) const;
};

// Returns a few remedies, the cheapest first. Each needs all of its changes to fit.
std::vector<Remedy> find_remedies(const RunShape& shape, const Capacity& capacity);

// The remedies, a line each, and what else might help.
std::vector<std::string> advice_lines(const RunShape& shape, const Capacity& capacity,
                                      std::span<const Remedy> remedies);

// Throws an InputError with the remedies if the run cannot fit, and warns if it barely does.
void require_fit(const RunShape& shape, const Capacity& capacity, const Notify& notify);

}  // namespace zrun
