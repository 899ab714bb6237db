#pragma once

#include <optional>
#include <set>
#include <thread>

#include "core/feedback.h"
#include "hub_upload/upload.h"

namespace zrun {

struct UploadJob {
  Path folder;
  std::string name;  // For messages.
  // Makes one attempt, resuming any earlier one. Returns the address of the upload, or an empty string if it
  // chose to upload nothing.
  std::function<std::string(const hub::Observer&)> send;
};

// Runs one upload at a time on a background thread, and retries it until it succeeds. A newer job replaces
// one that is waiting or keeps failing. Thread-safe.
class UploadQueue {
 public:
  enum class Priority { low, normal };

  explicit UploadQueue(Priority priority);

  void offer(UploadJob job);
  bool holds(const Path& folder) const;

  // Queues an upload's note or warning for the user, unless it has been shown before.
  void pass_on(const Message& message);
  // Queues a warning that uploads are failing, once for each outage.
  void report_failure(std::string_view what);
  std::vector<Message> take_messages();

  // Waits until the newest job is uploaded, or returns the error that prevented it: a refusal by the Hub, a
  // cancellation, or continuous failures for `timeout_s`. After an error, the queue uploads nothing more.
  std::optional<Error> drain(Feedback& feedback, const std::function<bool()>& cancelled, double timeout_s);

 private:
  struct ActiveUpload {
    UploadJob job;
    double started_s = 0;
    double advanced_s = 0;  // When the upload last made progress.
    int64_t most_done_bytes = 0;
    std::optional<double> stuck_since_s;  // The time of the first failure after that.
    std::optional<Error> failure;         // Empty while the upload is working.
    TransferProgress progress;
  };
  using Lock = std::unique_lock<std::mutex>;

  void work(const hub::Stop& stop);
  void run_upload(ActiveUpload& upload, Lock& lock, const hub::Stop& stop);
  bool attempt(ActiveUpload& upload, const hub::Stop& stop);
  void note_progress(ActiveUpload& upload, const TransferProgress& progress);
  void note_failure(ActiveUpload& upload, const Error& error);
  void announce_failure(std::string_view what);
  bool should_abandon(const ActiveUpload& upload) const;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<ActiveUpload> active_;
  std::optional<UploadJob> waiting_;
  std::optional<Error> damage_;  // Set if the last job had a damaged file.
  bool is_failing_ = false;
  // The backoff carries over between jobs, so that frequent checkpoints do not hammer a Hub that is down.
  double pause_s_ = 0;
  double next_attempt_s_ = 0;
  std::vector<Message> messages_;
  std::set<std::string> shown_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace zrun
