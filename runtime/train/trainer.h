#pragma once

#include "comm/communicator.h"
#include "core/feedback.h"
#include "runtime/config/config.h"
#include "runtime/train/stop_request.h"

namespace zrun {

// Trains as one rank of a job, and leaves the model in output_dir. Rank 0 alone reports progress.
// A SharedError reaches every rank. After any other failure this rank says why and aborts the job.
// Returns the signal that stopped the run early, after a checkpoint, or 0.
int train(const Config& config, Communicator& communicator, const Console& console,
          const StopRequest& stop = {}, FileSystem& files = local_files());

}  // namespace zrun
