#include "comm/control_plane.h"

#include "comm/control_node.h"

namespace zrun {

std::unique_ptr<ControlPlane> join_control_plane(const Rendezvous& rendezvous, const ControlHooks& hooks) {
  std::unique_ptr<control::Node> node = control::make_node(rendezvous, hooks, make_switchboard);
  node->join();
  return node;
}

}  // namespace zrun
