#pragma once

#include "runtime/session/objective.h"
#include "runtime/train/setup/batch.h"
#include "sharding/engine.h"

namespace zrun {

// The mean next-token loss over all trained tokens of a batch, which must outlive this.
class CrossEntropy final : public Objective {
 public:
  explicit CrossEntropy(const Batch& batch) : batch_(batch), tokens_(batch.count_tokens()) {}

  int64_t micro_batches() const override { return batch_.micro_batches(); }
  MicroBatch micro_batch(int64_t index) const override { return batch_.micro_batch(index); }
  float scale() const override { return static_cast<float>(1 / static_cast<double>(tokens_.targets)); }

  const TokenCounts& tokens() const { return tokens_; }
  double loss(const PassResult& result) const {
    return result.loss_sum() / static_cast<double>(tokens_.targets);
  }

 private:
  const Batch& batch_;
  TokenCounts tokens_;
};

}  // namespace zrun
