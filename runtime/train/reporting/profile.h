#pragma once

#include "comm/job_control.h"
#include "compute/operation_times.h"
#include "core/file_system.h"
#include "core/text.h"
#include "core/trace.h"

namespace zrun {

// Collective. Joins all ranks' traces into output_dir/profile.json, which Perfetto opens. A failure is a
// warning.
void write_profile(const Trace& trace, const Path& output_dir, FileSystem& files, JobControl& job,
                   const Notify& notify);

// Writes output_dir/profile-operations.json, with the slowest operation first. A failure is a warning.
void write_operation_times(const OperationTimes& times, int64_t steps, const Path& output_dir,
                           FileSystem& files, const Notify& notify);

}  // namespace zrun
