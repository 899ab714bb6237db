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

  // Where updates run. With EngineOptions::overlaps_update, this is not the compute stream.
  Stream& update_stream() const;
  // The updates that follow come after all work that compute has been given so far.
  void begin_update();
  // `queue_update` must queue the update of the given elements on update_stream(). It is called for each
  // window, so that copies overlap it.
  void update(int unit, const Update& queue_update);
  // Makes compute wait for the updates. It may then use held() and the gradients again.
  void end_update() const;

 private:
  void copy(Stream& stream, Trace::Label label, const StateVectors& from, const StateVectors& to) const;

  const Sharding& sharding_;
  Streams& streams_;
  Buffers buffers_;
  // Null unless the state is offloaded. Offloaded activations have other streams, so that they do not queue
  // behind an update.
  std::unique_ptr<Stream> to_device_;
  std::unique_ptr<Stream> to_host_;
  std::unique_ptr<Event> handed_over_;
  std::vector<std::unique_ptr<Event>> window_stored_;
  size_t next_window_ = 0;
  mutable bool is_updating_ = false;
};

}  // namespace zrun
