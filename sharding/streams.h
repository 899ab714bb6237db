#pragma once

#include <memory>
#include <vector>

#include "comm/call_ledger.h"
#include "comm/communicator.h"
#include "compute/device.h"
#include "core/trace.h"

namespace zrun {

// A rank's streams. Collectives and copies run on theirs while the model computes.
struct Streams {
  // The trace may be null, and must outlive the streams.
  Streams(Device& on_device, Communicator& with_ranks, Trace* into_trace)
      : device(on_device),
        communicator(with_ranks),
        trace(into_trace),
        compute(device.make_stream(StreamRole::compute)),
        communication(device.make_stream(StreamRole::communication)),
        computed(device.make_event()),
        communicated(device.make_event()) {}

  void add_copy_streams() {
    if (to_device) return;
    to_device = device.make_stream(StreamRole::to_device);
    to_host = device.make_stream(StreamRole::to_host);
  }

  // Makes the stream's later work wait for everything that has been queued on the compute stream so far.
  void order_after_compute(Stream& stream) const {
    compute->record(*computed);
    stream.wait(*computed);
  }

  void make_compute_wait_for_communication() const {
    communication->record(*communicated);
    compute->wait(*communicated);
  }

  // For CPU ranks that share memory. Later work on the communication stream waits until all ranks' streams
  // have come this far.
  // The job compares `bytes`, the size of what is handed over.
  void meet_other_ranks(int64_t bytes) {
    communicator.record({Call::Kind::all_to_all, bytes});
    communicator.all_reduce(*communication, Tensor::vector(&meeting_point, DType::f32, 1));
  }

  std::vector<std::unique_ptr<Event>> make_events(size_t count) const {
    std::vector<std::unique_ptr<Event>> events(count);
    for (auto& event : events) event = device.make_event();
    return events;
  }

  // `queue_work` must queue its work on the stream of the label's lane. The trace records when that work
  // runs.
  template <class QueueWork>
  void traced(Trace::Label label, const QueueWork& queue_work) const {
    traced(stream_of(label.lane), label, queue_work);
  }
  template <class QueueWork>
  void traced(Stream& stream, Trace::Label label, const QueueWork& queue_work) const {
    if (trace == nullptr || !trace->admits_stream_span()) return queue_work();
    const auto begin_s = std::make_shared<double>();
    stream.call([begin_s, into = trace] { *begin_s = into->now_s(); });
    queue_work();
    stream.call([begin_s, into = trace, label] { into->add(label, *begin_s); });
  }

  Stream& stream_of(Lane lane) const {
    switch (lane) {
      case Lane::communication: return *communication;
      case Lane::to_device: return *to_device;
      case Lane::to_host: return *to_host;
      default: return *compute;
    }
  }

  Device& device;
  Communicator& communicator;
  Trace* trace;
  float meeting_point = 0;
  std::unique_ptr<Stream> compute;
  std::unique_ptr<Stream> communication;
  // Null unless activations are offloaded. There are two, because PCIe carries both directions at once.
  std::unique_ptr<Stream> to_device;
  std::unique_ptr<Stream> to_host;
  std::unique_ptr<Event> computed;
  std::unique_ptr<Event> communicated;
};

}  // namespace zrun
