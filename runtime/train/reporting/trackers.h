#pragma once

#include "core/json.h"
#include "core/message.h"
#include "runtime/config/config.h"
#include "runtime/train/reporting/helper_process.h"

namespace zrun {

// The text of tracker_helper.py, which the build embeds.
const char* tracker_helper_source();

enum class TrackedEnding { finished, stopped };

// Sends a run's log to Weights & Biases and MLflow. Each has a helper process that runs its official Python
// client. Only `finish` waits for them, and a tracker's failure is a warning. If `finish` is never called,
// the helpers send what they have on their own, and mark the run as failed.
class Trackers {
 public:
  // `history` is the log_history of trainer_state.json. It may grow, and must outlive this object. A tracker
  // that already has a run with this `id` continues it.
  Trackers(const TrackingSection& settings, const std::string& id, const Json& history, Notify notify);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  ~Trackers();

  // Also prints what the helpers have reported.
  void send_new_entries();
  // Waits for at most the settings' timeout. Returns `done` if every tracker has the whole log.
  ExitStatus finish(TrackedEnding ending, const std::function<bool()>& cancelled = [] { return false; });

 private:
  struct Tracker {
    std::string name;
    std::optional<HelperProcess> helper;  // Absent once it has ended.
    size_t queued_entries = 0;
    bool knows_ending = false;
    ExitStatus status = ExitStatus::try_again;
    std::string problem;
    bool has_warned = false;
  };

  void start(std::string name, Json setup);
  void send(Tracker& tracker);
  void receive(Tracker& tracker);

  const TrackingSection& settings_;
  const Json& history_;
  Notify notify_;
  std::vector<Tracker> trackers_;
  std::optional<TrackedEnding> ending_;
};

}  // namespace zrun
