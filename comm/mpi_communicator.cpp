#include <mpi.h>

#include <array>
#include <atomic>
#include <chrono>
#include <numeric>
#include <thread>

#include "comm/mpi_communicator.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// MPI counts are ints, and its reductions allocate temporaries as large as their input.
constexpr int64_t message_bytes = 1 * gibi;
constexpr int64_t reduction_elements = 4 * mebi;

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw SystemError("MPI failed: {}", std::string_view(text.data(), length));
}

// MPI aborts a process that calls it after MPI_Finalize.
bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

// MPI's start and end, the job's failure and the timeout.
class MpiRuntime {
 public:
  explicit MpiRuntime(FailureSource failure) : failure_(std::move(failure)) {
    if (mpi_has_ended()) {
      throw InputError(
          "MPI has been finalized, and cannot start again; keep one zrun::Job, or start MPI before the "
          "first");
    }
    int started = 0;
    int thread_support = 0;
    MPI_Initialized(&started);
    owns_mpi_ = started == 0;
    check(owns_mpi_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support)
                    : MPI_Query_thread(&thread_support));
    if (thread_support >= MPI_THREAD_MULTIPLE) return;
    if (!owns_mpi_) {
      throw InputError("MPI was started without MPI_THREAD_MULTIPLE; ask MPI_Init_thread for it");
    }
    throw SystemError(
        "this MPI does not grant MPI_THREAD_MULTIPLE; use a build of Open MPI or MPICH that does");
  }
  MpiRuntime(const MpiRuntime&) = delete;
  MpiRuntime& operator=(const MpiRuntime&) = delete;

  ~MpiRuntime() {
    if (failure() || mpi_has_ended()) return;
    for (MPI_Comm& group : groups_) MPI_Comm_free(&group);
    if (owns_mpi_) MPI_Finalize();
  }

  // Collective. The copy lasts as long as this object.
  MPI_Comm copy_world() {
    MPI_Comm group = MPI_COMM_NULL;
    check(MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &group));
    check(MPI_Comm_set_errhandler(group, MPI_ERRORS_RETURN));
    return groups_.emplace_back(group);
  }

  std::exception_ptr failure() const { return failure_ ? failure_() : nullptr; }
  milliseconds timeout() const { return timeout_; }
  void set_timeout(milliseconds timeout) { timeout_ = timeout > 0ms ? timeout : milliseconds::max(); }

 private:
  FailureSource failure_;
  std::atomic<milliseconds> timeout_ = milliseconds::max();
  bool owns_mpi_ = false;
  std::vector<MPI_Comm> groups_;
};

// The non-blocking operations of one collective.
class Requests {
 public:
  // MPI must not be called after a failure, because the buffers of abandoned operations may have been freed.
  Requests(const MpiRuntime& mpi, const char* action, milliseconds timeout)
      : mpi_(mpi), action_(action), timeout_(timeout) {
    throw_if_failed();
    if (mpi_has_ended()) throw InputError("MPI has been finalized; destroy the zrun::Job before that");
  }

  MPI_Request* add() { return &requests_.emplace_back(); }

  void start(const Transfer& pieces, MPI_Comm group) {
    const auto start_all = [&](const std::vector<Transfer::Piece>& list, const auto& start_message) {
      for (const Transfer::Piece& piece : list) {
        for_each_chunk({0, piece.vector.bytes()}, message_bytes, [&](Range part) {
          check(start_message(piece.vector.data + part.begin, static_cast<int>(part.size()), MPI_BYTE,
                              piece.peer, 0, group, add()));
        });
      }
    };
    start_all(pieces.receives, MPI_Irecv);
    start_all(pieces.sends, MPI_Isend);
  }

  // MPI_Wait spins on a core that the compute threads need. This wait spins only while data is moving, which
  // shows as a slow poll. Otherwise it sleeps for a fraction of the time that it has been idle.
  void finish() {
    constexpr auto busy_poll = 5us;
    constexpr auto spin_time = 50us;
    constexpr auto max_sleep = 500us;
    Clock::time_point last_progress = Clock::now();
    Clock::time_point last_poll = last_progress;
    Clock::duration waited{};
    while (true) {
      throw_if_failed();
      const Clock::time_point before = Clock::now();
      // A longer gap means that the job was suspended.
      waited += std::min<Clock::duration>(before - std::exchange(last_poll, before), 250ms);
      check_deadline(waited);
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE));
      if (done != 0) return;
      const Clock::time_point now = Clock::now();
      if (now - before > busy_poll) last_progress = now;
      const Clock::duration idle = now - last_progress;
      if (idle > spin_time) std::this_thread::sleep_for(std::min<Clock::duration>(idle / 4, max_sleep));
    }
  }

  // A lost rank or a mismatch of calls is the real cause of many MPI errors, and is detected a moment later.
  void check(int code) const {
    constexpr auto pause = 10ms;
    for (auto waited = 0ms; code != MPI_SUCCESS && waited < 3s; waited += pause) {
      throw_if_failed();
      std::this_thread::sleep_for(pause);
    }
    zrun::check(code);
  }

 private:
  void throw_if_failed() const {
    if (const std::exception_ptr failure = mpi_.failure()) std::rethrow_exception(failure);
  }

  void check_deadline(Clock::duration waited) const {
    if (std::chrono::floor<milliseconds>(waited) <= timeout_) return;
    throw SystemError(
        "MPI's {} did not end within {:g} s; if another rank is only slow, raise ddp_timeout (in seconds)",
        action_, std::chrono::duration<double>(timeout_).count());
  }

  const MpiRuntime& mpi_;
  const char* action_;
  milliseconds timeout_;
  std::vector<MPI_Request> requests_;
};

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(const FailureSource& failure) : mpi_(failure) {
    check(MPI_Comm_rank(group_, &rank_));
    check(MPI_Comm_size(group_, &ranks_));
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void all_reduce(Stream& stream, const Tensor& values) override {
    stream.call([this, values] {
      for_each_chunk({0, values.elements()}, reduction_elements, [&](Range part) {
        Requests requests(mpi_, "all-reduce", mpi_.timeout());
        requests.check(MPI_Iallreduce(MPI_IN_PLACE, values.slice(part).data, static_cast<int>(part.size()),
                                      MPI_FLOAT, MPI_SUM, group_, requests.add()));
        requests.finish();
      });
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    stream.call([this, whole, shard] {
      // Each call covers one range of the whole vector, of which most ranks own nothing.
      for_each_chunk({0, shard.elements() * ranks_}, reduction_elements, [&](Range stretch) {
        const auto owned_by = [&](int owner) {
          return Range{0, shard.elements()}.shifted(shard.elements() * owner).overlap(stretch);
        };
        std::vector<int> counts(ranks_);
        for (int owner = 0; owner < ranks_; ++owner) counts[owner] = static_cast<int>(owned_by(owner).size());
        const Range own = owned_by(rank_);
        const Tensor result = own.empty() ? shard : shard.slice(own.shifted(-shard.elements() * rank_));
        Requests requests(mpi_, "reduce-scatter", mpi_.timeout());
        requests.check(MPI_Ireduce_scatter(whole.slice(stretch).data, result.data, counts.data(), MPI_FLOAT,
                                           MPI_SUM, group_, requests.add()));
        requests.finish();
      });
    });
  }

  // MPI's own all-gather would use a temporary or copy a rank's own part, and its counts are 32-bit.
  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    stream.call([this, shard, whole] {
      Requests requests(mpi_, "all-gather", mpi_.timeout());
      requests.start(all_gather_pieces(rank_, ranks_, shard, whole), group_);
      std::byte* own = whole.data + (rank_ * shard.bytes());
      if (own != shard.data) std::copy_n(shard.data, shard.bytes(), own);
      requests.finish();
    });
  }

  void transfer(Stream& stream, Transfer pieces) override {
    if (pieces.empty()) return;
    stream.call([this, pieces = std::move(pieces)] {
      Requests requests(mpi_, "transfer", mpi_.timeout());
      requests.start(pieces, group_);
      requests.finish();
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    const int size = static_cast<int>(message.size());
    std::vector<int> sizes(ranks());
    Requests size_request(mpi_, "exchange", milliseconds::max());
    size_request.check(
        MPI_Iallgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, host_world_, size_request.add()));
    size_request.finish();

    const int64_t total = std::reduce(sizes.begin(), sizes.end(), int64_t{0});
    expect(total <= message_bytes, "exchanged messages to be small");
    std::vector<int> offsets(ranks());
    std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);
    std::string joined(total, '\0');
    Requests text_request(mpi_, "exchange", milliseconds::max());
    text_request.check(MPI_Iallgatherv(message.data(), size, MPI_BYTE, joined.data(), sizes.data(),
                                       offsets.data(), MPI_BYTE, host_world_, text_request.add()));
    text_request.finish();

    std::vector<std::string> messages(ranks());
    for (int sender = 0; sender < ranks(); ++sender) {
      messages[sender] = joined.substr(offsets[sender], sizes[sender]);
    }
    return messages;
  }

  // A known failure has already been sent to the other ranks, which releases them without MPI_Abort.
  void abort(int exit_status) override {
    if (!failure()) MPI_Abort(MPI_COMM_WORLD, exit_status);
  }

  std::exception_ptr failure() const override { return mpi_.failure(); }
  void set_timeouts(const Timeouts& timeouts) override { mpi_.set_timeout(timeouts.collective); }

 private:
  MpiRuntime mpi_;
  // The stream and the host thread call MPI independently, so each needs its own.
  MPI_Comm group_ = mpi_.copy_world();
  MPI_Comm host_world_ = mpi_.copy_world();
  int rank_ = 0;
  int ranks_ = 1;
};

}  // namespace
}  // namespace zrun

zrun::Communicator* zrun_make_mpi_communicator(const zrun::FailureSource& failure) {
  return std::make_unique<zrun::MpiCommunicator>(failure).release();
}
