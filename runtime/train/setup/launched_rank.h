#pragma once

#include "core/feedback.h"
#include "runtime/config/config.h"
#include "runtime/session/hardware/hardware.h"

namespace zrun {

// The job, the hardware and the output of one rank of a command. Only rank 0 prints anything.
class LaunchedRank {
 public:
  LaunchedRank(JobControl& job, const Console& console);
  // Also sets the job's deadlines, and shows the config's notices.
  LaunchedRank(const Config& config, JobControl& job, const Console& console);

  JobControl& job() const { return job_; }
  Feedback& feedback() { return feedback_; }

  // Collective. The hardware lives as long as this.
  Hardware& start_hardware(const HardwareOptions& options, std::optional<int> gpu);

  // Runs collective `work`. If that fails on this rank alone, names the rank and aborts the job, which
  // releases the others. The owner of the streams must outlive the call, because a stream may be inside a
  // collective that only the abort ends.
  void run(const std::function<void()>& work);

 private:
  JobControl& job_;
  Console console_;
  Feedback feedback_;
  std::unique_ptr<Hardware> hardware_;
};

}  // namespace zrun
