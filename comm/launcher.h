#pragma once

#include <chrono>
#include <memory>

#include "comm/rendezvous.h"
#include "comm/watched_job.h"

namespace zrun {

// This process's rank according to its launcher's environment variables; 0 without a launcher.
int launcher_rank();

// Whether ZRUN_TEST_SHARE_GPU=1 lets all ranks use their first GPU. That is slow, and only for testing.
bool ranks_share_gpu();

// Joins the job that the launcher started: over MPI if possible, and otherwise over the control plane alone.
// The control plane watches the job in both cases. Without a launcher, the job has one rank and uses neither.
std::unique_ptr<JobControl> join_job(const WatchOptions& options = {});

// Collective. Connects a control plane that watches `job` and raises `latch`. If the ranks cannot connect,
// rank 0 warns and the job continues without a control plane.
std::unique_ptr<JobControl> watch_job(const std::shared_ptr<JobControl>& job,
                                      const std::shared_ptr<FailureLatch>& latch, Rendezvous overrides = {});

// The job's collectives for CPU tensors. Throws an InputError if its ranks are not connected by MPI.
Communicator& require_cpu_collectives(JobControl& job);

// Collective. Connects the ranks' GPUs. No collective waits longer than `timeout`, and abort() also aborts
// `job`. Both `job` and `gpu` must outlive the result.
std::unique_ptr<Communicator> join_gpus(JobControl& job, Device& gpu, std::chrono::milliseconds timeout);

}  // namespace zrun
