#pragma once

#include "model/micro_batch.h"

namespace zrun {

// What a step computes from its batch. It is the same object on every rank.
//
// A Session differentiates one kind of function: scale() times the sum of the target tokens' cross-entropies,
// each multiplied by its target weight. Any loss of the tokens' log-probabilities has the gradient of such a
// sum. So a preference or policy loss first calls Session::log_probs, and then gives its derivatives as
// weights.
class Objective {
 public:
  virtual ~Objective() = default;

  // How the batch is divided must not depend on the number of ranks, or the result would.
  virtual int64_t micro_batches() const = 0;

  // Called only on the rank that computes this micro-batch.
  virtual MicroBatch micro_batch(int64_t index) const = 0;

  virtual float scale() const = 0;
};

}  // namespace zrun
