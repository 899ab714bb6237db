#pragma once

#include <chrono>
#include <memory>

#include "comm/watched_job.h"

namespace zrun {

// This process's rank according to its launcher's environment variables; 0 without a launcher.
int launcher_rank();

// Whether ZRUN_TEST_SHARE_GPU=1 lets all ranks use their first GPU. That is slow, and only for testing.
bool ranks_share_gpu();

// Joins the job that the launcher started: over MPI if it can, and otherwise over the control plane alone,
// which moves no tensors. Either way the control plane watches it. Without a launcher this is the only rank,
// and neither is started.
std::unique_ptr<Communicator> join_job(const WatchOptions& options = {});

// Throws an InputError unless `job` can move tensors of the CPU device.
void require_cpu_collectives(const Communicator& job);

// Collective. `job`, watched by a control plane that raises `alarm`. If its ranks cannot connect one, they go
// on without it, and rank 0 warns.
std::unique_ptr<Communicator> watch_job(const std::shared_ptr<Communicator>& job,
                                        const std::shared_ptr<Alarm>& alarm, Rendezvous overrides = {});

// Collective. Collectives among the GPUs of the ranks of `job`, none of which lasts longer than `timeout`.
// Its abort() also aborts `job`. Both arguments must outlive it.
std::unique_ptr<Communicator> join_gpus(Communicator& job, Device& gpu, std::chrono::milliseconds timeout);

}  // namespace zrun
