#include "comm/nccl_communicator.h"

#include <future>
#include <thread>

#include "comm/nccl_backlog.h"
#include "comm/nccl_handle.h"

namespace zrun {
namespace cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds inspection_period = 100ms;
// For each step of ending a communicator: nothing is left that would be worth a longer wait.
constexpr milliseconds longest_farewell = 20s;
// A dying process closes NCCL's sockets first, and ours only after its GPU's context is torn down.
constexpr milliseconds longest_death = 5s;

int version_code() {
  int code = 0;
  check(nccl().get_version(&code), "report of its version");
  return code;
}

// Non-blocking mode is preferred, because only then can a communicator be aborted at any moment. But in
// NCCL 2.26 it hangs at random, and the variable overrides the communicator's own setting anyway.
bool uses_blocking_mode() {
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  return version_code() / 100 == 226 || (blocking != nullptr && std::string_view(blocking) == "1");
}

ncclResult_t send_and_receive(const Tensor& outgoing, const Tensor& incoming, int rank, int ranks,
                              ncclComm_t handle, cudaStream_t stream) {
  const int64_t bytes = incoming.columns * element_bytes(incoming.type);
  ncclResult_t result = nccl().group_start();
  if (is_error(result)) return result;
  for (int peer = 0; peer < ranks && !is_error(result); ++peer) {
    if (peer == rank) continue;
    if (rank < incoming.rows) {
      result = nccl().send(outgoing.row<std::byte>(peer), bytes, ncclInt8, peer, handle, stream);
    }
    if (peer >= incoming.rows || is_error(result)) continue;
    result = nccl().receive(incoming.row<std::byte>(peer), bytes, ncclInt8, peer, handle, stream);
  }
  // Also after an error: an open group would swallow this thread's later calls.
  const ncclResult_t end = nccl().group_end();
  return is_error(result) ? result : end;
}

// Rank 0's id. A rank that cannot load NCCL says so here, as the others would wait for it in vain.
ncclUniqueId agree_on_id(Communicator& job) {
  constexpr char ready = '+';
  ncclUniqueId id{};
  std::string report;
  try {
    const Nccl& loaded = nccl();
    if (job.rank() == 0) check(loaded.get_unique_id(&id), "start");
    report = ready + std::string(id.internal, sizeof(id));
  } catch (const Error& error) {
    report = fmt::format("rank {} cannot use NCCL: {}", job.rank(), error.what());
  }
  const std::vector<std::string> reports = job.exchange(report);
  for (const std::string& other : reports) {
    if (!other.starts_with(ready)) throw SystemError("{}", other);
  }
  reports.front().copy(id.internal, sizeof(id), 1);
  return id;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Communicator> job, Device& gpu, milliseconds timeout, RanksAre kind)
      : job_(std::move(job)), gpu_(gpu), timeout_(timeout), kind_(kind) {
    const CurrentGpu current(gpu_index_);
    const ncclUniqueId id = agree_on_id(*job_);
    is_blocking_ = uses_blocking_mode();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_blocking_ ? 1 : 0;
    or_fail([&] {
      complete("start", timeout_, [id, config, rank = rank(), ranks = ranks()](ncclComm_t& handle) mutable {
        return nccl().init(&handle, ranks, id, rank, &config);
      });
      watchdog_ = std::thread([this, stop = stop_watchdog_.get_future()] { watch(stop); });
    });
  }

  ~NcclCommunicator() override {
    stop_watchdog_.set_value();
    watchdog_.join();
    try {
      // The others may never come to an orderly end, and the error should not wait for them.
      if (std::uncaught_exceptions() > 0) throw SystemError("rank {} has failed", rank());
      const milliseconds limit = std::min(timeout_, longest_farewell);
      const CurrentGpu current(gpu_index_);
      poll("last collective", limit, [&] { return inspect() == nullptr; });
      complete("shutdown", limit, nccl().finalize);
      handle_->end(nccl().destroy, longest_farewell);
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  }

  int rank() const override { return job_->rank(); }
  int ranks() const override { return job_->ranks(); }

  void all_reduce(Stream& stream, const Tensor& values) override {
    expect(values.type == DType::f32 && values.contiguous(), "an fp32 vector to sum");
    if (values.elements() == 0) return;
    issue("all-reduce", stream, [=](ncclComm_t handle, cudaStream_t native) {
      return nccl().all_reduce(values.data, values.data, values.elements(), ncclFloat32, ncclSum, handle,
                               native);
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    expect(whole.type == DType::f32, "an fp32 vector to sum");
    expect_parts(whole, shard);
    if (shard.elements() == 0) return;
    issue("reduce-scatter", stream, [=](ncclComm_t handle, cudaStream_t native) {
      return nccl().reduce_scatter(whole.data, shard.data, shard.elements(), ncclFloat32, ncclSum, handle,
                                   native);
    });
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    expect_parts(whole, shard);
    if (shard.elements() == 0) return;
    issue("all-gather", stream, [=](ncclComm_t handle, cudaStream_t native) {
      return nccl().all_gather(shard.data, whole.data, shard.bytes(), ncclInt8, handle, native);
    });
  }

  // NCCL's own all-to-all knows neither strides nor ranks that only receive.
  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) override {
    if (ranks() == 1 || incoming.elements() == 0) return;
    const bool sends = rank() < incoming.rows;
    expect(
        incoming.rows <= ranks() && (!sends || (outgoing.rows >= ranks() && outgoing.type == incoming.type &&
                                                outgoing.columns == incoming.columns)),
        "a row for each rank, as long as those that arrive");
    issue("all-to-all", stream, [=, rank = rank(), ranks = ranks()](ncclComm_t handle, cudaStream_t native) {
      return send_and_receive(outgoing, incoming, rank, ranks, handle, native);
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    // The others may be inside a collective that this rank has given up, and would not come.
    if (const std::exception_ptr cause = own_failure()) std::rethrow_exception(cause);
    return job_->exchange(message);
  }

  void abort(int exit_status) override {
    fail(std::make_exception_ptr(SystemError("rank {} has aborted the job", rank())));
    job_->abort(exit_status);
  }

  std::exception_ptr failure() const override {
    const std::exception_ptr cause = own_failure();
    return cause ? cause : job_->failure();
  }

  void set_patience(const Patience& patience) override { job_->set_patience(patience); }
  void begin_step(int64_t step) override { job_->begin_step(step); }

 private:
  void expect_parts(const Tensor& whole, const Tensor& shard) const {
    expect(whole.type == shard.type && whole.contiguous() && shard.contiguous() &&
               whole.elements() >= shard.elements() * ranks(),
           "a vector with a shard for each rank");
  }

  template <class Call>
  void issue(const char* name, Stream& stream, const Call& call) {
    or_fail([&] {
      throw_if_failed();
      const CurrentGpu current(gpu_index_);
      cudaStream_t native = native_stream(stream);
      keep_threads_in_step();
      backlog_.add(name, native, [&] {
        complete(name, timeout_, [call, native](ncclComm_t handle) { return call(handle, native); });
      });
      keep_threads_in_step();
    });
  }

  // Within a process, an allocation or a full launch queue can wait for another GPU. That is a deadlock if
  // that GPU is in a collective which this rank has yet to join.
  void keep_threads_in_step() {
    if (kind_ == RanksAre::threads) job_->exchange("");
  }

  // Another thread carries the call out: NCCL's own, or in blocking mode one of ours, so that the wait has a
  // deadline either way. Until it has, a collective is not in its stream, and later work would overtake it.
  // This waits for that thread, not for the GPU.
  void complete(const char* action, milliseconds limit, const NcclHandle::Call& call) {
    throw_if_failed();
    const ncclResult_t result =
        is_blocking_ ? await(action, limit, handle_->call_on_own_thread(call)) : handle_->call(call);
    throw_if_failed();
    check(result, action);
    if (result == ncclInProgress) poll(action, limit, [&] { return state(action) == ncclSuccess; });
  }

  ncclResult_t await(const char* action, milliseconds limit, std::future<ncclResult_t> result) const {
    const Clock::time_point start = Clock::now();
    while (result.wait_for(inspection_period) == std::future_status::timeout) {
      throw_if_failed();
      check_deadline(start, limit, action);
    }
    return result.get();
  }

  template <class Done>
  void poll(const char* action, milliseconds limit, const Done& done) {
    const Clock::time_point start = Clock::now();
    while (!done()) {
      check_deadline(start, limit, action);
      // A launch takes microseconds, less than the shortest sleep. Making connections takes seconds.
      const Clock::duration waited = Clock::now() - start;
      if (waited < 1ms) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>(waited / 8, 10ms));
      }
    }
  }

  // Throws rather than returns an error. Another thread's call counts as work in progress.
  ncclResult_t state(const char* action) {
    ncclResult_t found = ncclInProgress;
    const std::optional<ncclResult_t> asked =
        handle_->try_call([&](ncclComm_t handle) { return nccl().get_state(handle, &found); });
    throw_if_failed();
    check(asked.value_or(ncclSuccess), action);
    check(found, action);
    return found;
  }

  const char* inspect() {
    throw_if_failed();
    const char* unfinished = backlog_.inspect(timeout_);
    state(unfinished != nullptr ? unfinished : "communication");
    return unfinished;
  }

  // The host cannot watch for itself: behind a collective that hangs, it may be stuck in a kernel launch.
  void watch(const std::future<void>& stop) {
    try {
      const CurrentGpu current(gpu_index_);
      while (stop.wait_for(inspection_period) == std::future_status::timeout) inspect();
    } catch (const std::exception& error) {
      wait_for_explanation(error);
      fail(std::current_exception());
    }
  }

  template <class Work>
  void or_fail(const Work& work) {
    try {
      work();
    } catch (const std::exception& error) {
      wait_for_explanation(error);
      fail(std::current_exception());
      throw_if_failed();
    }
  }

  // If a rank has died, the job will soon say which, and a restart is then worth trying.
  void wait_for_explanation(const std::exception& error) const {
    if (dynamic_cast<const ConnectionError*>(&error) == nullptr) return;
    const Clock::time_point deadline = Clock::now() + std::min(timeout_, longest_death);
    while (!failure() && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
  }

  // The device comes first. An abort lets NCCL's kernels end as if they had succeeded, and the host must not
  // take what they leave for a result.
  void fail(const std::exception_ptr& cause) {
    if (const std::scoped_lock lock(failure_mutex_); !failure_) {
      // A lost rank explains whatever NCCL makes of its absence.
      const std::exception_ptr lost_rank = job_->failure();
      failure_ = lost_rank ? lost_rank : cause;
    }
    fail_device(gpu_, own_failure());
    handle_->end(nccl().abort, longest_farewell);
  }

  std::exception_ptr own_failure() const {
    const std::scoped_lock lock(failure_mutex_);
    return failure_;
  }

  void throw_if_failed() const {
    if (const std::exception_ptr cause = failure()) std::rethrow_exception(cause);
  }

  std::shared_ptr<Communicator> job_;
  Device& gpu_;
  int gpu_index_ = gpu_index(gpu_);
  milliseconds timeout_;
  RanksAre kind_;
  bool is_blocking_ = false;
  std::shared_ptr<NcclHandle> handle_ = std::make_shared<NcclHandle>(gpu_index_);
  mutable std::mutex failure_mutex_;
  std::exception_ptr failure_;
  Backlog backlog_;
  std::promise<void> stop_watchdog_;
  std::thread watchdog_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Communicator> make_nccl_communicator(const std::shared_ptr<Communicator>& job, Device& gpu,
                                                     std::chrono::milliseconds timeout, RanksAre kind) {
  return std::make_unique<cuda::NcclCommunicator>(job, gpu, timeout, kind);
}

std::string nccl_version() {
  const int code = cuda::version_code();
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace zrun
