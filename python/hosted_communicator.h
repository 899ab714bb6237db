#pragma once

#include "comm/communicator.h"
#include "python/bindings.h"

namespace zrun::python {

// Collectives of CPU tensors, executed by a Python object, a zrun._peers.TorchPeers. Its methods are called
// on the stream's thread, except `exchange`.
std::unique_ptr<Communicator> make_hosted_communicator(nb::object peers);

}  // namespace zrun::python
