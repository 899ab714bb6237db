#pragma once

#include <deque>
#include <map>

#include "core/feedback.h"
#include "hub_upload/api/progress_board.h"

namespace zrun::hub {

// Turns the progress of a transfer into a line for each active file and one for the total, in columns.
class TransferLines {
 public:
  // `columns` is 0 for a log, where nothing is shortened or aligned.
  std::vector<Progress> render(const TransferProgress& progress, int columns, double time_s);

 private:
  // Over the last seconds of one phase.
  class RateMeter {
   public:
    std::optional<double> update(const FileProgress& progress, double time_s);

   private:
    std::string_view phase_;
    std::deque<std::pair<double, int64_t>> samples_;
  };

  struct ShownFile {
    RateMeter meter;
    size_t telling_offset = 0;
  };

  std::map<std::string, ShownFile> shown_;
  RateMeter total_meter_;
  int64_t longest_name_ = 0;
};

// Shows a transfer on `display`, which must outlive it.
Observer display_observer(Feedback& feedback);

}  // namespace zrun::hub
