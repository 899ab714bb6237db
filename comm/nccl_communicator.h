#pragma once

#include <chrono>
#include <memory>

#include "comm/communicator.h"

namespace zrun {

enum class RanksAre { processes, threads };

// Collective. Connects the ranks of `job`, each of which has its own GPU. Messages still travel over `job`.
// No wait for NCCL lasts longer than `timeout`. Any failure, including one of `job`, fails the device and
// ends the collectives of all groups. Both `job` and `gpu` must outlive the result.
std::unique_ptr<Communicator> make_nccl_communicator(JobControl& job, Device& gpu,
                                                     std::chrono::milliseconds timeout,
                                                     RanksAre kind = RanksAre::processes);

// Loads the library. Throws if it is missing.
std::string nccl_version();

}  // namespace zrun
