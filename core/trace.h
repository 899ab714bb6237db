#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "core/numbers.h"
#include "core/stopwatch.h"

namespace zrun {

enum class Lane { host, compute, communication, to_device, to_host, saving };

// A timeline of one rank's work, for the profiler. Thread-safe.
class Trace {
 public:
  struct Label {
    Lane lane;
    const char* name;  // Must be a string literal.
    int64_t number;    // The step, unit or layer.
  };
  struct Span {
    Label label;
    double begin_s;
    double end_s;
  };

  double now_s() const { return clock_.seconds(); }

  // Streams produce many spans, so only the first ones of a run are recorded.
  bool admits_stream_span() { return ++stream_spans_ <= most_stream_spans; }
  bool has_dropped_spans() const { return stream_spans_ > most_stream_spans; }

  void add(Label label, double begin_s) {
    const std::scoped_lock lock(mutex_);
    spans_.push_back({label, begin_s, now_s()});
  }

  std::vector<Span> spans() const {
    const std::scoped_lock lock(mutex_);
    return spans_;
  }

 private:
  static constexpr int64_t most_stream_spans = 50'000;

  Stopwatch clock_;
  std::atomic<int64_t> stream_spans_ = 0;
  mutable std::mutex mutex_;  // Guards spans_.
  std::vector<Span> spans_;
};

// Records its own lifetime as a span. The trace may be null.
class TracedScope {
 public:
  TracedScope(Trace* trace, Trace::Label label)
      : trace_(trace), label_(label), begin_s_(trace != nullptr ? trace->now_s() : 0) {}
  TracedScope(const TracedScope&) = delete;
  TracedScope& operator=(const TracedScope&) = delete;
  ~TracedScope() {
    if (trace_ != nullptr) trace_->add(label_, begin_s_);
  }

 private:
  Trace* trace_;
  Trace::Label label_;
  double begin_s_;
};

}  // namespace zrun
