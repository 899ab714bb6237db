#pragma once

#include <zrun/upload.h>

#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "core/text.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// The phase of a transfer that is queued, for which no rate is shown.
constexpr std::string_view waiting_phase = "waiting";

// The callbacks run on the thread that started the transfer.
struct Observer {
  Notify notify = [](const Message& /*message*/) {};
  std::function<void(const TransferProgress&)> progress = [](const TransferProgress& /*progress*/) {};
  Stop stop;
};

// Collects the progress and the messages of all threads of a transfer.
class ProgressTracker {
 public:
  // Runs `work` on another thread, and reports to `observer` ten times a second until it ends.
  void run(const Observer& observer, const std::function<void(const Stop&)>& work);

  void notify(Message message);
  void set_phase(std::string_view phase);
  void set_trouble(std::string trouble);
  void expect_files(int64_t files, int64_t bytes);

  // The progress of one file. It is shown for as long as this object lives.
  class Entry {
   public:
    Entry(ProgressTracker& tracker, std::string path, int64_t size_bytes);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry();

    // Each restarts the count at `kept_bytes`. Only a transfer counts towards the total.
    void begin_reading(std::string_view phase, int64_t kept_bytes = 0) { begin(phase, kept_bytes, false); }
    void begin_transfer(std::string_view phase, int64_t kept_bytes = 0) { begin(phase, kept_bytes, true); }
    void set_phase(std::string_view phase);
    void advance(int64_t bytes);
    void finish();

   private:
    friend ProgressTracker;
    void begin(std::string_view phase, int64_t kept_bytes, bool is_transfer);
    void add_to(FileProgress& total) const;

    ProgressTracker& tracker_;
    FileProgress shown_;
    FileProgress transferred_;
    bool is_transfer_ = false;
  };

  // One request's contribution to an entry. It is subtracted again unless complete() is called.
  class Part {
   public:
    Part(Entry& entry, int64_t bytes) : entry_(entry), bytes_(bytes) {}
    Part(const Part&) = delete;
    Part& operator=(const Part&) = delete;
    ~Part() { entry_.advance(-shown_bytes_); }

    void show(int64_t moved, int64_t whole);
    void complete();

   private:
    Entry& entry_;
    int64_t bytes_;
    int64_t shown_bytes_ = 0;
  };

 private:
  void report(const Observer& observer);

  std::mutex mutex_;
  std::vector<Message> messages_;
  std::list<const Entry*> entries_;
  TransferProgress ended_{.total = {.phase = "starting"}};  // Excludes the active entries.
};

}  // namespace zrun::hub
