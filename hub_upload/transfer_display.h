#pragma once

#include <deque>
#include <map>

#include "core/feedback.h"
#include "hub_upload/api/progress_tracker.h"

namespace zrun::hub {

// Turns the progress of a transfer into a line for each active file and one for the total, in columns.
class TransferLines {
 public:
  // `columns` is 0 for a log, where nothing is shortened or aligned.
  std::vector<Progress> render(const TransferProgress& progress, int columns, double time_s);

 private:
  // The rate over the last few seconds of one phase.
  class RateMeter {
   public:
    std::optional<double> update(const FileProgress& progress, double time_s);

   private:
    std::string_view phase_;
    std::deque<std::pair<double, int64_t>> samples_;
  };

  struct ShownFile {
    RateMeter meter;
    size_t distinguishing_offset = 0;
  };

  std::map<std::string, ShownFile> shown_;
  RateMeter total_meter_;
  int64_t longest_name_ = 0;
};

// Shows a transfer through `feedback`, which must outlive the result.
Observer display_observer(Feedback& feedback);

}  // namespace zrun::hub
