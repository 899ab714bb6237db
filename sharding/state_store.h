#pragma once

#include "sharding/sharding.h"
#include "sharding/streams.h"

namespace zrun {

// The optimizer's vectors for the same consecutive elements.
struct StateVectors {
  Tensor master;  // Optional.
  Tensor exp_avg;
  Tensor exp_avg_sq;

  StateVectors slice(Range span) const {
    return {master ? master.slice(span) : Tensor{}, exp_avg.slice(span), exp_avg_sq.slice(span)};
  }
};

// Keeps the optimizer state. If it is offloaded, an update streams it through two windows on the device.
class StateStore {
 public:
  struct Buffers {
    Buffers(Arena& arena, const Sharding& sharding);
    std::vector<StateVectors> kept;  // By unit, each as long as Sharding::held.
    std::vector<StateVectors> windows;
  };

  // `elements` count from the start of Sharding::held, and `state` starts with them.
  using Update = std::function<void(Range elements, const StateVectors& state)>;

  // The moments start at zero.
  StateStore(const Sharding& sharding, Streams& streams, Buffers buffers);

  const StateVectors& held(int unit) const { return buffers_.kept[unit]; }

  // `queue_update` must queue the update of the given elements on the compute stream. It is called for each
  // window, so that copies overlap it. All earlier use of the state must have finished, as it has once a
  // pass's result is read. Compute may use held() again after end_update().
  void update(int unit, const Update& queue_update);
  void end_update() const;

 private:
  void copy(Trace::Label label, const StateVectors& from, const StateVectors& to) const;

  const Sharding& sharding_;
  Streams& streams_;
  Buffers buffers_;
  std::unique_ptr<Event> fetched_;
  std::vector<std::unique_ptr<Event>> window_stored_;
  size_t next_window_ = 0;
};

}  // namespace zrun
