#pragma once

#include <functional>
#include <memory>

#include "comm/job_control.h"
#include "comm/rendezvous.h"
#include "core/message.h"

namespace zrun {

// If joining takes longer than this, the user is told which ranks are missing.
constexpr std::chrono::milliseconds join_notice_delay = std::chrono::seconds(10);

struct ControlHooks {
  // Called on rank 0, before it waits for the other ranks.
  std::function<void(uint16_t port)> on_listening;
  Notify notify;
  // Called once, on the plane's own thread, before any call throws the failure. It must not use the plane.
  std::function<void(const JobFailure&)> on_failure;
};

// Connects every rank to rank 0 over TCP, and returns once all have joined. The ranks exchange messages, send
// heartbeats and compare their recorded calls, which neither NCCL nor MPI does. An exchange waits for as long
// as every rank is alive. All failures are JobFailures.
//
// The destructor leaves the job cleanly. It briefly waits for rank 0 to leave too, because launchers kill all
// ranks once one has failed, and rank 0 is the rank that prints a shared error.
std::unique_ptr<JobControl> join_control_plane(const Rendezvous& rendezvous, const ControlHooks& hooks = {});

}  // namespace zrun
