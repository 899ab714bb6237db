#include "comm/nccl_communicator.h"

#include <future>
#include <thread>

#include "comm/nccl_handle.h"
#include "comm/nccl_pending.h"

namespace zrun {
namespace cuda {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr milliseconds inspection_period = 100ms;
// For each phase of shutdown. No remaining work is worth a longer wait.
constexpr milliseconds shutdown_timeout = 20s;
// A dying process closes NCCL's sockets first, and ours only after its GPU's context is torn down.
constexpr milliseconds peer_exit_grace = 5s;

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

ncclResult_t send_and_receive(const Transfer& pieces, ncclComm_t handle, cudaStream_t stream) {
  ncclResult_t result = nccl().group_start();
  if (is_error(result)) return result;
  for (const auto& [peer, vector] : pieces.sends) {
    if (!is_error(result)) result = nccl().send(vector.data, vector.bytes(), ncclInt8, peer, handle, stream);
  }
  for (const auto& [peer, vector] : pieces.receives) {
    if (!is_error(result)) {
      result = nccl().receive(vector.data, vector.bytes(), ncclInt8, peer, handle, stream);
    }
  }
  // This runs after an error too, because an open group would capture this thread's later calls.
  const ncclResult_t end = nccl().group_end();
  return is_error(result) ? result : end;
}

// Collective. Returns the id that rank 0 has made. A rank that cannot load NCCL reports that here, because
// the other ranks would otherwise wait for it until the timeout.
ncclUniqueId agree_on_id(JobControl& job) {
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

// A rank's connection to NCCL, with its timeouts, its watchdog and its first failure. The constructor is
// collective.
class NcclRuntime {
 public:
  NcclRuntime(JobControl& job, Device& gpu, milliseconds timeout, RanksAre kind)
      : job_(job), gpu_(gpu), timeout_(timeout), kind_(kind) {
    const CurrentGpu current(gpu_index_);
    const ncclUniqueId id = agree_on_id(job);
    is_blocking_ = uses_blocking_mode();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = is_blocking_ ? 1 : 0;
    or_fail([&] {
      complete("start", timeout_,
               [id, config, rank = job.rank(), ranks = job.ranks()](ncclComm_t& made) mutable {
                 return nccl().init(&made, ranks, id, rank, &config);
               });
      watchdog_ = std::thread([this, stop = stop_watchdog_.get_future()] { watch(stop); });
    });
  }
  NcclRuntime(const NcclRuntime&) = delete;
  NcclRuntime& operator=(const NcclRuntime&) = delete;

  ~NcclRuntime() {
    stop_watchdog_.set_value();
    watchdog_.join();
    try {
      // The other ranks may never shut down cleanly, and the error should not wait for them.
      if (std::uncaught_exceptions() > 0) throw SystemError("rank {} has failed", job_.rank());
      const milliseconds limit = std::min(timeout_, shutdown_timeout);
      const CurrentGpu current(gpu_index_);
      poll("last collective", limit, [&] { return inspect() == nullptr; });
      complete("shutdown", limit, nccl().finalize);
      end(nccl().destroy);
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  }

  // Threads take part in every call, so that they stay in step.
  bool may_skip_calls() const { return kind_ != RanksAre::threads; }

  template <class Launch>
  void issue(const char* name, Stream& stream, const Launch& launch) {
    or_fail([&] {
      throw_if_failed();
      const CurrentGpu current(gpu_index_);
      cudaStream_t native = native_stream(stream);
      keep_threads_in_step();
      pending_.add(name, native, [&] {
        complete(name, timeout_, [launch, native](ncclComm_t group) { return launch(group, native); });
      });
      keep_threads_in_step();
    });
  }

  // The device fails first. An abort lets NCCL's kernels end as if they had succeeded, and the host must not
  // mistake their output for a result.
  void fail(const std::exception_ptr& cause) {
    if (const std::scoped_lock lock(mutex_); !failure_) {
      // A lost rank is the real cause of whatever NCCL reports about its absence.
      const std::exception_ptr lost_rank = job_.failure();
      failure_ = lost_rank ? lost_rank : cause;
    }
    fail_device(gpu_, own_failure());
    end(nccl().abort);
  }

  std::exception_ptr own_failure() const {
    const std::scoped_lock lock(mutex_);
    return failure_;
  }

  std::exception_ptr failure() const {
    const std::exception_ptr cause = own_failure();
    return cause ? cause : job_.failure();
  }

 private:
  void end(ncclResult_t (*how)(ncclComm_t)) {
    if (const auto ending = handle_->end(how)) ending->wait_for(shutdown_timeout);
  }

  // Within a process, an allocation or a full launch queue can wait for another GPU. That is a deadlock if
  // that GPU is in a collective which this rank has yet to join.
  void keep_threads_in_step() {
    if (kind_ == RanksAre::threads) job_.exchange("");
  }

  // Another thread executes the call: NCCL's own, or in blocking mode one of ours. So the wait has a deadline
  // in both modes. Until the call returns, the collective is not in its stream, and later work would overtake
  // it. This waits for that thread, not for the GPU.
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

  // Throws if NCCL reports an error. Another thread's call counts as work in progress.
  ncclResult_t state(const char* action) {
    ncclResult_t found = ncclInProgress;
    const std::optional<ncclResult_t> asked =
        handle_->try_call([&](ncclComm_t group) { return nccl().get_state(group, &found); });
    throw_if_failed();
    check(asked.value_or(ncclSuccess), action);
    check(found, action);
    return found;
  }

  const char* inspect() {
    throw_if_failed();
    const char* unfinished = pending_.inspect(timeout_);
    state(unfinished != nullptr ? unfinished : "communication");
    return unfinished;
  }

  // The host thread cannot do this check, because behind a hung collective it may be stuck in a kernel
  // launch.
  void watch(const std::future<void>& stop) {
    try {
      const CurrentGpu current(gpu_index_);
      while (stop.wait_for(inspection_period) == std::future_status::timeout) inspect();
    } catch (const std::exception&) {
      fail_with_current_exception();
    }
  }

  template <class Work>
  void or_fail(const Work& work) {
    try {
      work();
    } catch (const std::exception&) {
      fail_with_current_exception();
      throw_if_failed();
    }
  }

  void fail_with_current_exception() {
    try {
      throw;
    } catch (const ConnectionError&) {
      // If a rank has died, the job will soon name it, with an exit status that asks for a restart.
      const Clock::time_point deadline = Clock::now() + std::min(timeout_, peer_exit_grace);
      while (!failure() && Clock::now() < deadline) std::this_thread::sleep_for(10ms);
      fail(std::current_exception());
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  }

  void throw_if_failed() const {
    if (const std::exception_ptr cause = failure()) std::rethrow_exception(cause);
  }

  JobControl& job_;
  Device& gpu_;
  int gpu_index_ = gpu_index(gpu_);
  milliseconds timeout_;
  RanksAre kind_;
  bool is_blocking_ = false;
  std::shared_ptr<NcclHandle> handle_ = std::make_shared<NcclHandle>(gpu_index_);
  mutable std::mutex mutex_;  // Guards failure_.
  std::exception_ptr failure_;
  PendingCollectives pending_;
  std::promise<void> stop_watchdog_;
  std::thread watchdog_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(JobControl& job, Device& gpu, milliseconds timeout, RanksAre kind)
      : job_(job), runtime_(job, gpu, timeout, kind) {}

  int rank() const override { return job_.rank(); }
  int ranks() const override { return job_.ranks(); }

  void all_reduce(Stream& stream, const Tensor& values) override {
    expect(values.type == DType::f32 && values.contiguous(), "an fp32 vector to sum");
    if (values.elements() == 0) return;
    runtime_.issue("all-reduce", stream, [=](ncclComm_t group, cudaStream_t native) {
      return nccl().all_reduce(values.data, values.data, values.elements(), ncclFloat32, ncclSum, group,
                               native);
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    expect(whole.type == DType::f32, "an fp32 vector to sum");
    expect_parts(whole, shard);
    if (shard.elements() == 0) return;
    runtime_.issue("reduce-scatter", stream, [=](ncclComm_t group, cudaStream_t native) {
      return nccl().reduce_scatter(whole.data, shard.data, shard.elements(), ncclFloat32, ncclSum, group,
                                   native);
    });
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    expect_parts(whole, shard);
    if (shard.elements() == 0) return;
    runtime_.issue("all-gather", stream, [=](ncclComm_t group, cudaStream_t native) {
      return nccl().all_gather(shard.data, whole.data, shard.bytes(), ncclInt8, group, native);
    });
  }

  void transfer(Stream& stream, Transfer pieces) override {
    if (pieces.empty() && runtime_.may_skip_calls()) return;
    runtime_.issue("transfer", stream, [pieces = std::move(pieces)](ncclComm_t group, cudaStream_t native) {
      return send_and_receive(pieces, group, native);
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    // The other ranks may be stuck in a collective that this rank has abandoned, and would never answer.
    if (const std::exception_ptr cause = runtime_.own_failure()) std::rethrow_exception(cause);
    return job_.exchange(message);
  }

  void abort(int exit_status) override {
    runtime_.fail(std::make_exception_ptr(SystemError("rank {} has aborted the job", rank())));
    job_.abort(exit_status);
  }

  std::exception_ptr failure() const override { return runtime_.failure(); }
  void set_timeouts(const Timeouts& timeouts) override { job_.set_timeouts(timeouts); }
  void begin_step(int64_t step) override { job_.begin_step(step); }
  void record(const Call& call) override { job_.record(call); }
  Communicator* cpu_communicator() override { return job_.cpu_communicator(); }

 private:
  void expect_parts(const Tensor& whole, const Tensor& shard) const {
    expect(whole.type == shard.type && whole.contiguous() && shard.contiguous() &&
               whole.elements() >= shard.elements() * ranks(),
           "a vector with a shard for each rank");
  }

  JobControl& job_;
  NcclRuntime runtime_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Communicator> make_nccl_communicator(JobControl& job, Device& gpu,
                                                     std::chrono::milliseconds timeout, RanksAre kind) {
  return std::make_unique<cuda::NcclCommunicator>(job, gpu, timeout, kind);
}

std::string nccl_version() {
  const int code = cuda::version_code();
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace zrun
