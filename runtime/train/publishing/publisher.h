#pragma once

#include <memory>

#include "core/feedback.h"
#include "runtime/config/config.h"
#include "runtime/session/checkpoints/remote_target.h"

namespace zrun {

// What publishing needs to know of a run.
struct PublishedRun {
  std::string id;
  int64_t first_step = 0;   // That of the checkpoint from which it resumes.
  std::string resumed_log;  // That checkpoint's trainer_state.json.
  Path resumed_folder;
  int64_t total_steps = 0;
  int64_t save_interval = 0;
  int64_t checkpoint_bytes = 0;
  int64_t model_bytes = 0;
};

// Sends a run's checkpoints and its model to hub_model_id, beside training. Only rank 0 has one.
// Destroying it abandons the uploads that are still under way.
class Publisher : public RemoteTarget {
 public:
  // Call this first. Throws an InputError if the repository holds what this run may not replace, or has no
  // room for its model. Returns the forecast of its storage, unless the Hub is out of reach.
  virtual std::optional<std::string> begin(PublishedRun run) = 0;

  // Its messages since the last call.
  virtual std::vector<Message> take_messages() = 0;

  // These wait, and show progress. They give up once `cancelled`, or after a limited time of failures, with
  // an Error that gives the command to finish the job. A last checkpoint that is damaged or refused is only
  // a warning at first, so that the model is still uploaded; send_model throws its Error after that.
  virtual void finish_checkpoints(Feedback& feedback, const std::function<bool()>& cancelled) = 0;
  virtual void send_model(Feedback& feedback, const std::function<bool()>& cancelled) = 0;
};

inline void relay_messages(Publisher* publisher, Feedback& feedback) {
  if (publisher == nullptr) return;
  for (const Message& message : publisher->take_messages()) feedback.notify(message);
}

bool publishes_to_base(const Config& config);

// Throws an InputError if the name or the token cannot work. A Hub that is out of reach is only a warning,
// unless the run may have to resume from it.
std::unique_ptr<Publisher> make_publisher(const Config& config);

// For a plan. Nothing if the limit is not known, or the Hub does not answer at once.
std::optional<int64_t> ask_for_room_on_hub(const Config& config);

}  // namespace zrun
