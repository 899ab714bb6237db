#pragma once

#include "runtime/train/setup/run_setup.h"

namespace zrun {

// Samples to evaluate on, in a fixed order. It refers to the RunSetup that it was made from.
struct SampleSet {
  // Packing would not change a loss, so these are never packed.
  Batch batch(Range positions) const {
    return unpacked_batch(corpus, micro_batch_size, positions, sample_at);
  }

  const Corpus& corpus;
  int64_t size = 0;
  int64_t micro_batch_size = 1;
  std::function<int64_t(int64_t position)> sample_at;
};

// test_datasets, or else the samples that val_set_size holds out.
SampleSet validation_set(const RunSetup& setup);
SampleSet training_set(const RunSetup& setup);

struct MeanLoss {
  double loss = 0;
  int64_t targets = 0;
};

// Collective. The mean next-token loss over all trained tokens, which is the same at any number of ranks.
MeanLoss measure_loss(const SampleSet& samples, Session& session, Feedback& feedback);

}  // namespace zrun
