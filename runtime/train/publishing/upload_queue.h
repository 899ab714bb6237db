#pragma once

#include <optional>
#include <set>
#include <thread>

#include "core/feedback.h"
#include "hub_upload/upload.h"

namespace zrun {

struct Parcel {
  Path folder;
  std::string name;  // For messages.
  // One attempt, which goes on from the last. Returns the address of the result, or nothing if it has chosen
  // to send nothing.
  std::function<std::string(const hub::Observer&)> send;
};

// Sends one parcel at a time on a thread of its own, again and again if need be. A newer parcel replaces one
// that is waiting or failing. Any thread may call it.
class UploadQueue {
 public:
  enum class Priority { low, normal };

  explicit UploadQueue(Priority priority);

  void offer(Parcel parcel);
  bool holds(const Path& folder) const;

  // Makes news of an upload's message, if it is a warning or a note, and new.
  void pass_on(const Message& message);
  // Says so, unless uploads are known to be failing already.
  void report_failure(std::string_view what);
  std::vector<Message> take_news();

  // Waits for the newest parcel, and returns what kept it from arriving: a refusal, `cancelled`, or failures
  // for `patience_s` on end. After that, the queue sends nothing more.
  std::optional<Error> drain(Feedback& feedback, const std::function<bool()>& cancelled, double patience_s);

 private:
  struct Turn {
    Parcel parcel;
    double started_s = 0;
    double advanced_s = 0;  // When it last got further than ever before.
    int64_t most_done_bytes = 0;
    std::optional<double> stuck_since_s;  // The first failure since then.
    std::optional<Error> failure;         // Absent while it works.
    TransferProgress progress;
  };
  using Lock = std::unique_lock<std::mutex>;

  void work(const hub::Stop& stop);
  void take_turn(Turn& turn, Lock& lock, const hub::Stop& stop);
  bool attempt(Turn& turn, const hub::Stop& stop);
  void note_progress(Turn& turn, const TransferProgress& progress);
  void note_failure(Turn& turn, const Error& error);
  void announce_failure(std::string_view what);
  bool gives_way(const Turn& turn) const;

  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::optional<Turn> turn_;
  std::optional<Parcel> waiting_;
  std::optional<Error> damage_;  // Of the parcel whose turn was last.
  bool is_failing_ = false;
  // They outlast a turn, so that frequent checkpoints do not hammer a Hub that is down.
  double pause_s_ = 0;
  double next_attempt_s_ = 0;
  std::vector<Message> news_;
  std::set<std::string> said_;
  std::jthread thread_;  // Last, so that it ends first.
};

}  // namespace zrun
