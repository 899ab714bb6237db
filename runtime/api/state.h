#pragma once

#include <zrun/model.h>

#include "data/tokenizer/tokenizer.h"
#include "runtime/api/library_checkpoints.h"

// What stands behind the public classes.
namespace zrun::detail {

struct JobState {
  // Without `hosted`, it joins the ranks that the launcher started.
  JobState(std::chrono::seconds collective_timeout, Notify receiver, std::unique_ptr<JobControl> hosted = {});

  // Engines share the job's communicator, so one's collectives must end before another's begin. Switching is
  // collective, because ranks that meant different engines would mix their tensors up.
  void switch_to(const OptimizerState& optimizer);
  void finish_active_engine();

  std::unique_ptr<JobControl> control;
  Notify notify;  // Silent on all ranks but the first.
  std::chrono::milliseconds timeout;
  const Engine* active_engine = nullptr;
  int64_t active_number = 0;
  int64_t optimizers_made = 0;
};

// Members are in the order in which they depend on each other.
struct OptimizerState {
  explicit OptimizerState(JobState& its_job) : job(its_job) {}

  // Collective. Makes the session with `allocate`, and gives `advice` if it runs out of memory.
  void start(const OptimizerOptions& options, std::string_view advice,
             const std::function<std::unique_ptr<Session>()>& allocate);
  // Returns the session, once it is the job's active one and its work follows the caller's.
  Session& enter();
  // Makes the caller's later work wait for the engine's.
  void leave() const;
  void require_weights(int unit) const;
  void require_all_weights() const;

  JobState& job;
  int64_t number = 0;  // Among the job's optimizers.
  std::optional<int> gpu;
  ModelLayout layout;                 // For a model that zrun knows only by its shapes.
  std::unique_ptr<TunedModel> model;  // For one of zrun's decoders.
  std::unique_ptr<Hardware> hardware;
  std::unique_ptr<Session> session;
  std::unique_ptr<LibraryCheckpoints> checkpoints;
  std::vector<int> listed_order;  // The layout's index of each tensor of Optimizer::units().
  std::vector<bool> has_weights;  // By unit.
  void* caller_stream = nullptr;
  int last_lent_unit = -1;
};

struct ModelState {
  OptimizerState& shared() const { return optimizer->state(); }
  JobControl& job() const { return *shared().job.control; }
  int64_t micro_batch_tokens() const { return options.micro_batch_size * options.sequence_len; }

  ModelOptions options;
  Tokens stop_tokens;
  std::optional<Tokenizer> tokenizer;  // Read at its first use, because a model need not have one.
  std::unique_ptr<Optimizer> optimizer;
};

}  // namespace zrun::detail
