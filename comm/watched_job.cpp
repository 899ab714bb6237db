#include "comm/watched_job.h"

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "comm/call_ledger.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;

// After a failure, the process exits this soon even if its stack has not unwound.
constexpr auto unwind_timeout = 1s;
// A launcher kills ranks one by one. The delay keeps the last rank from reporting the first as lost.
constexpr auto report_delay = 30ms;
// Once one rank exits, mpirun soon kills the rest, so the other ranks give the reporter time to print.
constexpr auto wait_for_reporter = 400ms;
constexpr auto mismatch_details_timeout = 5s;

uint64_t add_to_digest(uint64_t digest, int64_t value) {
  constexpr uint64_t fnv_prime = 0x100000001b3;
  return (digest ^ static_cast<uint64_t>(value)) * fnv_prime;
}

// Takes its job control from `job`, and its collectives from `inner`. It reports each collective to `job`.
class RecordedCommunicator final : public Communicator {
 public:
  RecordedCommunicator(JobControl& job, std::shared_ptr<Collectives> inner)
      : job_(job), inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int ranks() const override { return inner_->ranks(); }

  void all_reduce(Stream& stream, const Tensor& values) override {
    record({Call::Kind::all_reduce, values.bytes()});
    inner_->all_reduce(stream, values);
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    record({Call::Kind::reduce_scatter, shard.bytes()});
    inner_->reduce_scatter(stream, whole, shard);
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    record({Call::Kind::all_gather, shard.bytes()});
    inner_->all_gather(stream, shard, whole);
  }

  void transfer(Stream& stream, Transfer pieces) override { inner_->transfer(stream, std::move(pieces)); }

  std::vector<std::string> exchange(const std::string& message) override { return job_.exchange(message); }
  void abort(int exit_status) override { job_.abort(exit_status); }
  std::exception_ptr failure() const override { return job_.failure(); }
  void set_timeouts(const Timeouts& timeouts) override { job_.set_timeouts(timeouts); }
  void begin_step(int64_t step) override { job_.begin_step(step); }
  void record(const Call& call) override { job_.record(call); }
  Communicator* cpu_communicator() override { return job_.cpu_communicator(); }

 private:
  JobControl& job_;
  std::shared_ptr<Collectives> inner_;
};

class WatchedJob final : public JobControl {
 public:
  WatchedJob(std::shared_ptr<JobControl> job, std::shared_ptr<JobControl> plane,
             std::shared_ptr<FailureLatch> latch)
      : plane_(std::move(plane)), job_(std::move(job)), latch_(std::move(latch)) {
    if (Communicator* cpu = job_->cpu_communicator()) {
      cpu_.emplace(*this, std::shared_ptr<Communicator>(job_, cpu));
    }
  }

  // Launchers kill all ranks once one has failed, so no rank exits before rank 0 has printed its error.
  ~WatchedJob() override {
    try {
      checked_exchange(Call::Kind::end, "");
    } catch (const std::exception&) {
      latch_->exit_if_raised();
    }
  }

  int rank() const override { return job_->rank(); }
  int ranks() const override { return job_->ranks(); }
  Communicator* cpu_communicator() override { return cpu_ ? &*cpu_ : nullptr; }

  std::vector<std::string> exchange(const std::string& message) override {
    return checked_exchange(Call::Kind::exchange, message);
  }

  void abort(int exit_status) override {
    if (plane_) plane_->abort(exit_status);
    latch_->exit_if_raised();
    // MPI's abort would end this process, unless it finds that the job has already failed.
    if (!latch_->options().may_exit) {
      latch_->raise({SystemError("rank {} has aborted the job", rank()), JobFailure::already_reported});
    }
    job_->abort(exit_status);
  }

  std::exception_ptr failure() const override {
    const std::exception_ptr raised = latch_->failure();
    return raised ? raised : job_->failure();
  }

  void set_timeouts(const Timeouts& timeouts) override {
    if (plane_) plane_->set_timeouts(timeouts);
    job_->set_timeouts(timeouts);
  }

  void begin_step(int64_t step) override {
    if (plane_) plane_->begin_step(step);
    job_->begin_step(step);
  }

  void record(const Call& call) override {
    for (const int64_t field : {static_cast<int64_t>(call.kind), call.bytes, call.senders}) {
      digest_ = add_to_digest(digest_, field);
    }
    if (plane_) plane_->record(call);
  }

 private:
  // The control plane compares calls with a short delay. Every save is confirmed by an exchange, so comparing
  // digests here keeps a wrong result from being saved during that delay.
  std::vector<std::string> checked_exchange(Call::Kind kind, const std::string& message) {
    if (const std::exception_ptr raised = latch_->failure()) std::rethrow_exception(raised);
    record({kind});
    const std::string header = fmt::format("{:016x}", digest_);
    std::vector<std::string> messages = job_->exchange(header + message);
    const std::string first = messages.front().substr(0, header.size());
    for (int sender = 0; sender < ranks(); ++sender) {
      if (!messages[sender].starts_with(first)) throw_mismatch(sender);
      messages[sender].erase(0, header.size());
    }
    return messages;
  }

  // The control plane soon raises a better error, which names the two calls.
  [[noreturn]] void throw_mismatch(int other) {
    const auto deadline = std::chrono::steady_clock::now() + mismatch_details_timeout;
    while (plane_ && !latch_->failure() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(10ms);
    }
    latch_->raise(
        {SystemError("ranks 0 and {} have called different collectives; {}", other, mismatch_advice), 0});
    std::rethrow_exception(latch_->failure());
  }

  std::shared_ptr<JobControl> plane_;  // Destroyed last, so that it also watches MPI's shutdown.
  std::shared_ptr<JobControl> job_;
  std::shared_ptr<FailureLatch> latch_;
  uint64_t digest_ = 0;  // Of this rank's calls so far.
  std::optional<RecordedCommunicator> cpu_;
};

}  // namespace

void FailureLatch::raise(const JobFailure& failure) {
  const std::scoped_lock lock(raising_);
  if (exit_status_ != 0) return;
  const int status = static_cast<int>(failure.status());
  // Set first, so that MPI calls stop: Open MPI ends a process in which it finds a broken TCP connection.
  failure_ = std::make_exception_ptr(failure);
  exit_status_ = status;
  // Started before the report, which can block too.
  if (options_.may_exit) {
    std::thread([status] {
      std::this_thread::sleep_for(unwind_timeout);
      std::_Exit(status);
    }).detach();
  }
  if (failure.reporter() == rank_ && options_.report) {
    std::this_thread::sleep_for(report_delay);
    options_.report(failure);
  } else if (options_.may_exit && failure.reporter() != JobFailure::already_reported) {
    std::this_thread::sleep_for(wait_for_reporter);
  }
}

void FailureLatch::exit_if_raised() const {
  const std::scoped_lock lock(raising_);
  if (!options_.may_exit || exit_status_ == 0) return;
  std::fflush(stdout);
  std::_Exit(exit_status_);
}

std::unique_ptr<JobControl> make_watched_job(std::shared_ptr<JobControl> job,
                                             std::shared_ptr<JobControl> plane,
                                             std::shared_ptr<FailureLatch> latch) {
  return std::make_unique<WatchedJob>(std::move(job), std::move(plane), std::move(latch));
}

std::unique_ptr<Communicator> record_calls(std::unique_ptr<Communicator> communicator) {
  const std::shared_ptr<Communicator> shared = std::move(communicator);
  return std::make_unique<RecordedCommunicator>(*shared, shared);
}

}  // namespace zrun
