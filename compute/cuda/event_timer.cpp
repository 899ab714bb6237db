#include "compute/cuda/event_timer.h"

namespace zrun::cuda {
namespace {

// Named by the weight's shape, because the number of tokens changes from one micro-batch to the next.
std::string describe_matmul(const op::Matmul& op) {
  const bool is_weight_gradient = op.transpose == Transpose::a;
  const Tensor& weight = is_weight_gradient ? op.out : op.b;
  const char* pass = op.transpose == Transpose::b ? "forward" : "input gradient";
  return fmt::format("Matmul, {}, {} x {}", is_weight_gradient ? "weight gradient" : pass, weight.rows,
                     weight.columns);
}

double flops_of(const op::Matmul& op) {
  const int64_t depth = op.transpose == Transpose::a ? op.a.rows : op.a.columns;
  return 2 * static_cast<double>(op.out.elements()) * static_cast<double>(depth);
}

}  // namespace

void EventTimer::time(const char* name, const Operation& operation, const std::function<void()>& launch) {
  // More than CUDA's launch queue holds, so the oldest has finished and the wait costs nothing.
  constexpr size_t most_pending = 4096;
  if (pending_.size() >= most_pending) {
    context_.await(pending_.front().end.get());
    collect_oldest();
  }
  OwnedEvent begin = record();
  launch();
  OwnedEvent end = record();
  const auto* matmul = std::get_if<op::Matmul>(&operation);
  pending_.push_back({matmul != nullptr ? describe_matmul(*matmul) : name,
                      matmul != nullptr ? flops_of(*matmul) : 0, std::move(begin), std::move(end)});
}

void EventTimer::collect() {
  while (!pending_.empty()) collect_oldest();
}

OwnedEvent EventTimer::record() {
  if (spare_.empty()) spare_.push_back(context_.make_event(cudaEventDefault));
  OwnedEvent event = std::move(spare_.back());
  spare_.pop_back();
  check(cudaEventRecord(event.get(), stream_), "record an event");
  return event;
}

void EventTimer::collect_oldest() {
  Interval& oldest = pending_.front();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, oldest.begin.get(), oldest.end.get()), "time an operation");
  context_.options().operation_times->add(oldest.name, milliseconds / 1e3, oldest.flops);
  spare_.push_back(std::move(oldest.begin));
  spare_.push_back(std::move(oldest.end));
  pending_.pop_front();
}

}  // namespace zrun::cuda
