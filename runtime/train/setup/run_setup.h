#pragma once

#include <memory>
#include <optional>

#include "checkpoint/saved_state.h"
#include "comm/communicator.h"
#include "core/feedback.h"
#include "data/corpus.h"
#include "data/sample_order.h"
#include "runtime/session/inputs/weight_source.h"
#include "runtime/session/planning/capacity.h"
#include "runtime/train/setup/batch.h"
#include "runtime/train/setup/dataset_origin.h"
#include "runtime/train/setup/launched_rank.h"

namespace zrun {

// All of a run's inputs, read and checked before any large allocation. Making one is collective.
struct RunSetup {
  // `resumed` has the checkpoint, if there is one.
  RunSetup(Config run_config, WeightSource resumed, std::optional<int> gpu, LaunchedRank& rank);

  RunShape shape() const { return {&model, config, ranks, device}; }

  Config config;  // With the batch sizes that the run uses.
  int ranks;
  DeviceKind device;
  ModelOrigin origin;
  TunedModel model;
  const Hardware& hardware;  // Started before the capacity is measured, so that NCCL has taken its memory.
  Capacity capacity;
  WeightSource source;
  Corpus corpus;
  SampleOrder order;
  std::unique_ptr<const Batches> batches;
  const StepPlan& plan;

 private:
  Capacity settle_sizes(const SavedState* checkpoint, std::optional<int> gpu, Communicator& communicator,
                        Feedback& feedback);
};

Corpus load_corpus(const Config& config, const BaseModel& model, DatasetCommits& commits, Feedback& feedback);

}  // namespace zrun
