#pragma once

#include <optional>

#include "data/corpus.h"
#include "data/sample_order.h"
#include "model/micro_batch.h"
#include "model/parameters.h"
#include "runtime/train/setup/step_plan.h"

namespace zrun {

// Samples of a corpus, in numbered micro-batches.
struct Batch {
  const Corpus& corpus;
  std::vector<std::vector<int64_t>> samples;  // Indices into the corpus, by micro-batch.

  int64_t micro_batches() const { return std::ssize(samples); }
  int64_t sample_count() const;
  MicroBatch micro_batch(int64_t index) const;
  // Uses only the token cache's index, so that a rank reads only the samples that it computes.
  TokenCounts count_tokens() const;
  // The FLOPs of a forward and backward pass, without recomputation. `counts` is the result of
  // count_tokens().
  double flops(const DecoderParameters& model, const TokenCounts& counts) const;
};

// The samples at these positions, in micro-batches of consecutive ones.
Batch unpacked_batch(const Corpus& corpus, int64_t micro_batch_size, Range positions,
                     const std::function<int64_t(int64_t)>& sample_at);

// The steps of a run, and the samples of each. The corpus and the order must outlive it.
class Batches {
 public:
  Batches(const Config& config, int ranks, const Corpus& corpus, const SampleOrder& order);
  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;

  const StepPlan& plan() const { return plan_; }
  Batch for_step(int64_t step) const;

 private:
  EpochPacks& packs_of(int64_t epoch) const;
  LengthGroups& groups_of(int64_t epoch) const;

  const Corpus& corpus_;
  const SampleOrder& order_;
  int64_t micro_batch_size_;
  int64_t sequence_len_;
  std::optional<PackingOptions> packing_;
  mutable int64_t packed_epoch_ = -1;
  mutable std::unique_ptr<EpochPacks> packs_;
  StepPlan plan_;
  bool groups_by_length_;
  mutable int64_t grouped_epoch_ = -1;
  mutable std::unique_ptr<LengthGroups> groups_;
};

}  // namespace zrun
