#pragma once

#include "runtime/train/setup/run_setup.h"

namespace zrun {

// Samples to evaluate on, in a fixed order. It refers to the RunSetup that it was made from.
struct SampleSet {
  int64_t size = 0;
  int64_t micro_batch_size = 1;
  std::function<Batch(Range positions)> batch;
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
