#include <mpi.h>

#include <array>
#include <atomic>
#include <chrono>
#include <thread>

#include "comm/mpi_module.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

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

// MPI ends a process that calls it after its end.
bool mpi_has_ended() {
  int ended = 0;
  MPI_Finalized(&ended);
  return ended != 0;
}

// What ends a wait other than its success.
struct WaitLimits {
  const Communicator& job;
  const char* action;
  std::chrono::milliseconds timeout = std::chrono::milliseconds::max();
};

// Operations in flight.
class Requests {
 public:
  // After a failure MPI must stand still: the buffers of the operations that were given up may be gone.
  explicit Requests(const WaitLimits& limits) : limits_(limits) {
    throw_if_failed();
    if (mpi_has_ended()) throw InputError("MPI has been finalized; destroy the zrun::Job before that");
  }

  MPI_Request* add() { return &requests_.emplace_back(); }

  void send(const Tensor& vector, int peer, MPI_Comm world) {
    for_each_chunk({0, vector.bytes()}, message_bytes, [&](Range part) {
      check(MPI_Isend(vector.data + part.begin, static_cast<int>(part.size()), MPI_BYTE, peer, 0, world,
                      add()));
    });
  }

  void receive(const Tensor& vector, int peer, MPI_Comm world) {
    for_each_chunk({0, vector.bytes()}, message_bytes, [&](Range part) {
      check(MPI_Irecv(vector.data + part.begin, static_cast<int>(part.size()), MPI_BYTE, peer, 0, world,
                      add()));
    });
  }

  // MPI's own wait spins, on a core that the compute threads need. This one spins only while data moves,
  // which shows as a slow poll, and otherwise sleeps for a fraction of the time that it has been idle.
  void finish() {
    constexpr auto busy_poll = 5us;
    constexpr auto spin_time = 50us;
    constexpr auto longest_sleep = 500us;
    Clock::time_point last_progress = Clock::now();
    Clock::time_point last_poll = last_progress;
    Clock::duration waited{};
    while (true) {
      throw_if_failed();
      const Clock::time_point before = Clock::now();
      // A longer gap is time in which the job was suspended.
      waited += std::min<Clock::duration>(before - std::exchange(last_poll, before), 250ms);
      check_deadline(waited);
      int done = 0;
      check(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE));
      if (done != 0) return;
      const Clock::time_point now = Clock::now();
      if (now - before > busy_poll) last_progress = now;
      const Clock::duration idle = now - last_progress;
      if (idle > spin_time) std::this_thread::sleep_for(std::min<Clock::duration>(idle / 4, longest_sleep));
    }
  }

  // A lost rank, or calls that differ, explain whatever MPI makes of them, and are known a moment later.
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
    if (const std::exception_ptr failure = limits_.job.failure()) std::rethrow_exception(failure);
  }

  void check_deadline(Clock::duration waited) const {
    if (std::chrono::floor<std::chrono::milliseconds>(waited) <= limits_.timeout) return;
    throw SystemError(
        "MPI's {} did not end within {:g} s; if another rank is only slow, raise ddp_timeout (in seconds)",
        limits_.action, std::chrono::duration<double>(limits_.timeout).count());
  }

  WaitLimits limits_;
  std::vector<MPI_Request> requests_;
};

Tensor row_of(const Tensor& matrix, int row) { return matrix.row_range({row, row + 1}); }

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(FailureSource failure) : failure_(std::move(failure)) {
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
    if (thread_support < MPI_THREAD_MULTIPLE) {
      if (!owns_mpi_) {
        throw InputError("MPI was started without MPI_THREAD_MULTIPLE; ask MPI_Init_thread for it");
      }
      throw SystemError(
          "this MPI does not grant MPI_THREAD_MULTIPLE; use a build of Open MPI or MPICH that does");
    }
    // The host and the stream each keep their own order of calls, so each has a communicator of its own.
    for (MPI_Comm* world : {&host_world_, &stream_world_}) {
      check(MPI_Comm_dup(MPI_COMM_WORLD, world));
      check(MPI_Comm_set_errhandler(*world, MPI_ERRORS_RETURN));
    }
    check(MPI_Comm_rank(host_world_, &rank_));
    check(MPI_Comm_size(host_world_, &ranks_));
  }

  ~MpiCommunicator() override {
    if (failure() || mpi_has_ended()) return;
    MPI_Comm_free(&stream_world_);
    MPI_Comm_free(&host_world_);
    if (owns_mpi_) MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void all_reduce(Stream& stream, const Tensor& values) override {
    stream.call([this, values] {
      for_each_chunk({0, values.elements()}, reduction_elements, [&](Range part) {
        Requests requests({*this, "all-reduce", timeout_});
        requests.check(MPI_Iallreduce(MPI_IN_PLACE, values.slice(part).data, static_cast<int>(part.size()),
                                      MPI_FLOAT, MPI_SUM, stream_world_, requests.add()));
        requests.finish();
      });
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    stream.call([this, whole, shard] {
      // Each call covers a stretch of the whole, of which most ranks own nothing.
      for_each_chunk({0, shard.elements() * ranks_}, reduction_elements, [&](Range stretch) {
        const auto owned_by = [&](int owner) {
          return Range{0, shard.elements()}.shifted(shard.elements() * owner).overlap(stretch);
        };
        std::vector<int> counts(ranks_);
        for (int owner = 0; owner < ranks_; ++owner) counts[owner] = static_cast<int>(owned_by(owner).size());
        const Range own = owned_by(rank_);
        const Tensor result = own.empty() ? shard : shard.slice(own.shifted(-shard.elements() * rank_));
        Requests requests({*this, "reduce-scatter", timeout_});
        requests.check(MPI_Ireduce_scatter(whole.slice(stretch).data, result.data, counts.data(), MPI_FLOAT,
                                           MPI_SUM, stream_world_, requests.add()));
        requests.finish();
      });
    });
  }

  // This and all_to_all are sends and receives: MPI's collectives would pass through a temporary or copy a
  // rank's own part, and count in ints.
  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    stream.call([this, shard, parts = whole.shaped(ranks_, shard.elements())] {
      Requests requests({*this, "all-gather", timeout_});
      for_each_peer([&](int sender, int receiver) {
        requests.receive(row_of(parts, sender), sender, stream_world_);
        requests.send(shard, receiver, stream_world_);
      });
      auto* own = parts.row<std::byte>(rank_);
      if (own != shard.data) std::copy_n(shard.data, shard.bytes(), own);
      requests.finish();
    });
  }

  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) override {
    stream.call([this, outgoing, incoming] {
      Requests requests({*this, "all-to-all", timeout_});
      for_each_peer([&](int sender, int receiver) {
        if (sender < incoming.rows) requests.receive(row_of(incoming, sender), sender, stream_world_);
        if (rank_ < incoming.rows) requests.send(row_of(outgoing, receiver), receiver, stream_world_);
      });
      requests.finish();
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    const int size = static_cast<int>(message.size());
    std::vector<int> sizes(ranks_);
    Requests size_request({*this, "exchange"});
    size_request.check(
        MPI_Iallgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, host_world_, size_request.add()));
    size_request.finish();

    const int64_t total = std::reduce(sizes.begin(), sizes.end(), int64_t{0});
    expect(total <= message_bytes, "small messages between hosts");
    std::vector<int> offsets(ranks_);
    std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);
    std::string joined(total, '\0');
    Requests text_request({*this, "exchange"});
    text_request.check(MPI_Iallgatherv(message.data(), size, MPI_BYTE, joined.data(), sizes.data(),
                                       offsets.data(), MPI_BYTE, host_world_, text_request.add()));
    text_request.finish();

    std::vector<std::string> messages(ranks_);
    for (int sender = 0; sender < ranks_; ++sender) {
      messages[sender] = joined.substr(offsets[sender], sizes[sender]);
    }
    return messages;
  }

  // A failure that is known here has been passed on, and releases the others without ending any process.
  void abort(int exit_status) override {
    if (!failure()) MPI_Abort(MPI_COMM_WORLD, exit_status);
  }

  std::exception_ptr failure() const override { return failure_ ? failure_() : nullptr; }

  void set_patience(const Patience& patience) override {
    timeout_ = patience.collective > 0ms ? patience.collective : std::chrono::milliseconds::max();
  }

 private:
  // Ranks start with different peers, so that no one rank is everyone's first.
  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for (int distance = 1; distance < ranks_; ++distance) {
      visit((rank_ + ranks_ - distance) % ranks_, (rank_ + distance) % ranks_);
    }
  }

  FailureSource failure_;
  std::atomic<std::chrono::milliseconds> timeout_ = std::chrono::milliseconds::max();
  bool owns_mpi_ = false;
  MPI_Comm host_world_ = MPI_COMM_NULL;
  MPI_Comm stream_world_ = MPI_COMM_NULL;
  int rank_ = 0;
  int ranks_ = 1;
};

}  // namespace
}  // namespace zrun

zrun::Communicator* zrun_make_mpi_communicator(const zrun::FailureSource& failure) {
  return std::make_unique<zrun::MpiCommunicator>(failure).release();
}
