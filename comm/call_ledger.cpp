#include "comm/call_ledger.h"

#include <fmt/format.h>

namespace zrun {

std::string describe(const Call& call) {
  switch (call.kind) {
    case Call::Kind::all_reduce: return fmt::format("an all-reduce of {} bytes", call.bytes);
    case Call::Kind::reduce_scatter: return fmt::format("a reduce-scatter of {} bytes per rank", call.bytes);
    case Call::Kind::all_gather: return fmt::format("an all-gather of {} bytes per rank", call.bytes);
    case Call::Kind::all_to_all:
      return fmt::format("an all-to-all of {} bytes per rank from {} senders", call.bytes, call.senders);
    case Call::Kind::exchange: return "an exchange of messages";
    case Call::Kind::end: return "the end of the job";
    default: return "none";
  }
}

std::string describe_step(int64_t step) {
  return step > 0 ? fmt::format("in step {}", step) : "before its first step";
}

std::optional<CallLedger::Entry> CallLedger::add(int rank, const Call& call) {
  const size_t index = counts_[rank]++ - settled_;
  if (index == open_.size()) open_.push_back({{rank, call}});
  const Entry first = open_[index].first;
  if (++open_[index].callers == counts_.size()) {
    open_.pop_front();
    ++settled_;
  }
  return first.call.matches(call) ? std::nullopt : std::optional(first);
}

}  // namespace zrun
