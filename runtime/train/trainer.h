#pragma once

#include "comm/job_control.h"
#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

// How a program asks a run to save and exit. The library handles no signal itself.
struct StopRequest {
  // Called before the first step. Until then there is no work to lose.
  std::function<void()> begin_listening = [] {};
  // The signal that was received, or 0. A signal to one rank stops all.
  std::function<int()> signal = [] { return 0; };
};

// Trains as one rank of a job, and leaves the model in output_dir. Only rank 0 reports progress.
// A SharedError reaches every rank. After any other failure, this rank prints the cause and aborts the job.
// Returns the signal that stopped the run early, after a checkpoint, or 0.
int train(const Config& config, JobControl& job, const Console& console, const StopRequest& stop = {},
          FileSystem& files = local_files());

}  // namespace zrun
