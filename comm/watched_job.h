#pragma once

#include <memory>

#include "comm/alarm.h"
#include "comm/control_plane.h"

namespace zrun {

// `job`, whose calls `plane` follows; it may be `job` itself, or null if there is none. Its failures must
// raise `alarm`. No exchange succeeds unless all ranks have made the same calls up to it. Destroying the
// result is collective.
std::unique_ptr<Communicator> make_watched_job(std::shared_ptr<Communicator> job,
                                               std::shared_ptr<ControlPlane> plane,
                                               std::shared_ptr<Alarm> alarm);

// `collectives`, whose exchanges go through `job`. If that is watched, their calls are followed too.
std::unique_ptr<Communicator> watch_with(Communicator& job, std::unique_ptr<Communicator> collectives);

// False for a control plane, watched or not.
bool moves_tensors(const Communicator& job);

}  // namespace zrun
