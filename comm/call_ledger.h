#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

namespace zrun {

constexpr const char* mismatch_advice =
    "check that all ranks run the same command and build, and if they do, report this as a bug in zrun";

// One rank's call of a collective. The values of Kind are part of the control protocol.
struct Call {
  enum class Kind : uint32_t { none, all_reduce, reduce_scatter, all_gather, all_to_all, exchange, end };

  Kind kind = Kind::none;
  int64_t bytes = 0;    // The size of one rank's part.
  int64_t senders = 0;  // The number of ranks that send in an all-to-all.
  int64_t step = 0;     // Used only in error messages.

  bool matches(const Call& other) const {
    return kind == other.kind && bytes == other.bytes && senders == other.senders;
  }
};

std::string describe(const Call& call);   // an all-reduce of 64 bytes
std::string describe_step(int64_t step);  // in step 3

// Compares the n-th call of every rank, for each n. It keeps only calls that some rank has yet to make.
class CallLedger {
 public:
  struct Entry {
    int rank = 0;
    Call call;
  };

  explicit CallLedger(int ranks) : counts_(ranks) {}

  // Returns another rank's call at this position, if it differs.
  std::optional<Entry> add(int rank, const Call& call);

 private:
  struct Place {
    Entry first;
    size_t callers = 0;
  };

  std::vector<size_t> counts_;  // By rank.
  size_t settled_ = 0;
  std::deque<Place> open_;
};

}  // namespace zrun
