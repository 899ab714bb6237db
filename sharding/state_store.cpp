#include "sharding/state_store.h"

namespace zrun {
namespace {

constexpr size_t window_count = 2;

// A GPU copies a window in about a millisecond, far longer than a launch. A CPU keeps one in its cache.
int64_t offload_window_elements(const Sharding& sharding) {
  return sharding.options.device == DeviceKind::cpu ? 64 * kibi : 4 * mebi;
}

StateVectors take_state(Arena& arena, const Sharding& sharding, MemoryUse use, int64_t elements,
                        MemoryPlace place) {
  const auto take = [&] { return arena.take(use, sharding.options.state_type, elements, place); };
  return {sharding.has_master() ? take() : Tensor{}, take(), take()};
}

// op::Zero has no int8 kernel, but zero is all zero bits in every type.
void zero(Stream& stream, const Tensor& vector) {
  stream.run(op::Zero{Tensor::vector(vector.data, DType::f32, vector.bytes() / element_bytes(DType::f32))});
}

}  // namespace

StateStore::Buffers::Buffers(Arena& arena, const Sharding& sharding) {
  const bool offloads = sharding.options.offloads_state;
  int64_t longest = 0;
  for (int unit = 0; unit < sharding.layout->unit_count(); ++unit) {
    const int64_t elements = sharding.held(unit).size();
    kept.push_back(take_state(arena, sharding, MemoryUse::optimizer_state, elements,
                              offloads ? MemoryPlace::pinned : MemoryPlace::device));
    longest = std::max(longest, elements);
  }
  while (offloads && windows.size() < window_count) {
    windows.push_back(take_state(arena, sharding, MemoryUse::buffers,
                                 std::min(longest, offload_window_elements(sharding)), MemoryPlace::device));
  }
}

StateStore::StateStore(const Sharding& sharding, Streams& streams, Buffers buffers)
    : sharding_(sharding),
      streams_(streams),
      buffers_(std::move(buffers)),
      handed_over_(streams.device.make_event()),
      window_stored_(streams.make_events(buffers_.windows.size())) {
  if (sharding.options.offloads_state) {
    to_device_ = streams.device.make_stream(StreamRole::to_device);
    to_host_ = streams.device.make_stream(StreamRole::to_host);
  }
  for (const StateVectors& state : buffers_.kept) {
    zero(*streams.compute, state.exp_avg);
    zero(*streams.compute, state.exp_avg_sq);
  }
}

// On a GPU, AdamW takes a small fraction of the time of a window's copy, so the two can share a stream.
Stream& StateStore::update_stream() const {
  return to_device_ && sharding_.options.overlaps_update ? *to_device_ : *streams_.compute;
}

void StateStore::begin_update() {
  is_updating_ = true;
  if (to_device_) streams_.order_after_compute(*to_device_);
}

void StateStore::end_update() const {
  if (!std::exchange(is_updating_, false)) return;
  for (const auto& stored : window_stored_) streams_.compute->wait(*stored);
}

void StateStore::copy(Stream& stream, Trace::Label label, const StateVectors& from,
                      const StateVectors& to) const {
  streams_.traced(stream, label, [&] {
    if (from.master) stream.run(op::Copy{from.master, to.master});
    stream.run(op::Copy{from.exp_avg, to.exp_avg});
    stream.run(op::Copy{from.exp_avg_sq, to.exp_avg_sq});
  });
}

void StateStore::update(int unit, const Update& queue_update) {
  const Range all{0, sharding_.held(unit).size()};
  if (!sharding_.options.offloads_state) return queue_update(all, held(unit));
  for_each_chunk(all, offload_window_elements(sharding_), [&](Range part) {
    const size_t index = std::exchange(next_window_, (next_window_ + 1) % window_count);
    const StateVectors window = buffers_.windows[index].slice({0, part.size()});
    const StateVectors kept = held(unit).slice(part);
    to_device_->wait(*window_stored_[index]);
    copy(*to_device_, {Lane::to_device, "fetch state of unit", unit}, kept, window);
    to_device_->record(*handed_over_);
    update_stream().wait(*handed_over_);
    queue_update(part, window);
    update_stream().record(*handed_over_);
    to_host_->wait(*handed_over_);
    copy(*to_host_, {Lane::to_host, "store state of unit", unit}, window, kept);
    to_host_->record(*window_stored_[index]);
  });
}

}  // namespace zrun
