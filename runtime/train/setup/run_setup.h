#pragma once

#include "data/corpus.h"
#include "data/sample_order.h"
#include "runtime/session/planning/capacity.h"
#include "runtime/train/setup/batch.h"
#include "runtime/train/setup/dataset_origin.h"
#include "runtime/train/setup/launched_rank.h"
#include "runtime/train/setup/streamed_batches.h"

namespace zrun {

// All of a run's inputs, read and checked before any large allocation.
struct RunSetup {
  RunShape shape() const { return {&model, config, ranks, device, hosts}; }
  const StepPlan& plan() const { return stream ? stream->plan() : batches->plan(); }

  Config config;  // With the batch sizes that the run uses.
  int ranks;
  DeviceKind device;
  Hosts hosts;
  ModelOrigin origin;
  TunedModel model;
  const Hardware& hardware;
  Capacity capacity;
  WeightSource source;
  Corpus corpus;
  SampleOrder order;
  std::unique_ptr<const Batches> batches;  // It refers to the two members above.
  // Null unless the data is streamed. If so, training takes its batches from here, and the three members
  // above cover only the first shard.
  std::unique_ptr<StreamedBatches> stream;
  std::optional<Corpus> test_corpus;
};

// Collective. `resumed` has only the checkpoint to resume from, if there is one.
std::unique_ptr<RunSetup> prepare_run(Config config, WeightSource resumed, std::optional<int> gpu,
                                      LaunchedRank& rank);

Corpus load_corpus(const DataSection& data, const BaseModel& model, DatasetCommits& commits,
                   Feedback& feedback);

// The newest checkpoint in hub_model_id belongs to another run. All ranks throw this.
class AnotherRunOnHub : public SharedError {
 public:
  AnotherRunOnHub(const Config& config, std::string_view differences)
      : SharedError(ExitStatus::bad_input,
                    "{} holds another run, which differs in {}; choose another hub_model_id, or "
                    "replace that run with --hub_overwrite=true",
                    config.publishing.hub_model_id, differences) {}
};

}  // namespace zrun
