#pragma once

#include <zrun/upload.h>

#include <atomic>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "core/text.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// The callbacks run on the thread that asked for the transfer.
struct Observer {
  Notify notify = [](const Message& /*message*/) {};
  std::function<void(const TransferProgress&)> progress = [](const TransferProgress& /*progress*/) {};
  Stop stop;
};

// Where the threads of a transfer say how far they are.
class ProgressBoard {
 public:
  // Runs `work` on another thread, and tells `observer` what it posts here, ten times a second.
  void relay(const Observer& observer, const std::function<void(const Stop&)>& work);

  void say(Message message);
  void set_phase(std::string_view phase);
  void set_trouble(std::string trouble);
  void expect_files(int64_t files, int64_t bytes);

  // On the board while it lives.
  class Line {
   public:
    Line(ProgressBoard& board, std::string path, int64_t size_bytes);
    Line(const Line&) = delete;
    Line& operator=(const Line&) = delete;
    ~Line();

    // Starts from nothing but `kept_bytes`. Only a transfer counts towards the total.
    void begin_reading(std::string_view phase, int64_t kept_bytes = 0) { begin(phase, kept_bytes, false); }
    void begin_transfer(std::string_view phase, int64_t kept_bytes = 0) { begin(phase, kept_bytes, true); }
    void set_phase(std::string_view phase);
    void advance(int64_t bytes);
    void finish();

   private:
    friend ProgressBoard;
    void begin(std::string_view phase, int64_t kept_bytes, bool is_transfer);
    void add_to(FileProgress& total) const;

    ProgressBoard& board_;
    FileProgress shown_;
    FileProgress transferred_;
    bool is_transfer_ = false;
  };

  // One part's share of a line, which is taken back unless the part arrives.
  class Share {
   public:
    Share(Line& line, int64_t bytes) : line_(line), bytes_(bytes) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { line_.advance(-shown_bytes_); }

    void show(int64_t moved, int64_t whole);
    void complete();

   private:
    Line& line_;
    int64_t bytes_;
    int64_t shown_bytes_ = 0;
  };

 private:
  void report(const Observer& observer);

  std::mutex mutex_;
  std::vector<Message> messages_;
  std::list<const Line*> lines_;
  TransferProgress ended_{.total = {.phase = "starting"}};  // Without the lines that are on the board.
};

}  // namespace zrun::hub
