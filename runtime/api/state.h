#pragma once

#include <zrun/optimizer.h>

#include <set>

#include "core/feedback.h"
#include "core/text.h"
#include "sharding/engine.h"

// What stands behind the public classes.
namespace zrun::detail {

struct JobState {
  // Without `hosted`, it joins the ranks that the launcher started.
  JobState(std::chrono::seconds collective_timeout, Notify receiver,
           std::unique_ptr<Communicator> hosted = {});

  // Engines share the job's communicator, so one's collectives end before another's begin. A change of turn
  // is collective: ranks that meant different engines would mix their tensors up.
  void give_turn_to(const OptimizerState& optimizer);
  void end_turn();
  // For code that reports as a program would. Each line goes to `notify`.
  Feedback make_feedback() const;

  std::unique_ptr<Communicator> communicator;
  Notify notify;  // Silent but on rank 0.
  std::chrono::milliseconds timeout;
  const Engine* engine_in_turn = nullptr;
  int64_t number_in_turn = 0;
  int64_t optimizers_made = 0;
};

struct OptimizerState {
  // Of an engine that has its weights, and that outlives this.
  explicit OptimizerState(Engine& filled_engine)
      : engine(filled_engine), has_weights(engine.sharding().layout->unit_count(), true) {}

  void join(JobState& its_job) {
    job = &its_job;
    number = its_job.optimizers_made++;
  }
  // The engine, once it has the job's turn and its work follows the caller's.
  Engine& enter();
  // Lets the caller's later work see the engine's.
  void leave() const;
  void require_weights(int unit) const;
  void require_all_weights() const;

  Engine& engine;
  std::vector<bool> has_weights;  // By unit.
  JobState* job = nullptr;        // Without one it can only step.
  int64_t number = 0;             // Among the job's.
  std::shared_ptr<void> owner;    // Optional: what the engine lives in.
  Arena memory;                   // A share of the engine's, for views that may outlive it.
  std::optional<int> gpu;
  std::optional<void*> caller_stream;  // Nothing if the caller never touches the engine's memory.
  CheckpointFiles companion_files;     // They go into every checkpoint.
  int64_t steps = 0;
  int64_t samplings = 0;  // Model::sample's calls with random numbers, which a resume must not repeat.
  int last_lent_unit = -1;
  std::set<std::filesystem::path> own_folders;  // Canonical; on rank 0.
  // What save() last wrote, until the state changes.
  std::optional<std::pair<std::filesystem::path, std::string>> saved_path_and_digest;
};

}  // namespace zrun::detail
