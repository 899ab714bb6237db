#pragma once

#include "comm/job_control.h"
#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

// `zrun probe`: runs real updates at each of `sizes`, or at powers of 2 if there are none. It writes two
// reports into output_dir, and touches nothing else there. All ranks must call it, and rank 0 prints the
// results.
void probe(const Config& config, std::vector<int64_t> sizes, JobControl& job, const Console& console,
           const PrintLine& print);

}  // namespace zrun
