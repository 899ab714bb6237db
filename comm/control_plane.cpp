#include "comm/control_plane.h"

#include "comm/control_node.h"

namespace zrun {

std::unique_ptr<JobControl> join_control_plane(const Rendezvous& rendezvous, const ControlHooks& hooks) {
  const auto make_node = rendezvous.rank == 0 ? control::make_coordinator : control::make_member;
  std::unique_ptr<control::Node> node = make_node(rendezvous, hooks, make_frame_server);
  node->join();
  return node;
}

}  // namespace zrun
