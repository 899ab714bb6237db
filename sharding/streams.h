#pragma once

#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "compute/device.h"

namespace zrun {

// A rank's two streams. Collectives run on one while the model computes on the other.
struct Streams {
  Streams(Device& on_device, Communicator& with_ranks)
      : device(on_device),
        communicator(with_ranks),
        compute(device.make_stream(StreamRole::compute)),
        communication(device.make_stream(StreamRole::communication)),
        computed(device.make_event()) {}

  // Later communication sees all that compute has been given so far, and cannot overwrite what that reads.
  void order_communication_after_compute() const {
    compute->record(*computed);
    communication->wait(*computed);
  }

  std::vector<std::unique_ptr<Event>> make_events(size_t count) const {
    std::vector<std::unique_ptr<Event>> events(count);
    for (auto& event : events) event = device.make_event();
    return events;
  }

  Device& device;
  Communicator& communicator;
  std::unique_ptr<Stream> compute;
  std::unique_ptr<Stream> communication;
  std::unique_ptr<Event> computed;
};

}  // namespace zrun
