#include "comm/watched_job.h"

#include <thread>

namespace zrun {
namespace {

using namespace std::chrono_literals;

constexpr auto longest_wait_for_verdict = 5s;

// The calls that this rank has made, through any communicator of its job.
class CallTrail {
 public:
  explicit CallTrail(std::shared_ptr<ControlPlane> plane) : plane_(std::move(plane)) {}

  ControlPlane* plane() const { return plane_.get(); }
  uint64_t digest() const { return digest_; }

  void add(const Call& call) {
    for (const int64_t field : {static_cast<int64_t>(call.kind), call.bytes, call.senders}) {
      constexpr uint64_t fnv_prime = 0x100000001b3;
      digest_ = (digest_ ^ static_cast<uint64_t>(field)) * fnv_prime;
    }
    if (plane_) plane_->note(call);
  }

 private:
  std::shared_ptr<ControlPlane> plane_;
  uint64_t digest_ = 0;
};

// Adds the collectives of streams to a trail, and forwards everything.
class Traced : public Communicator {
 public:
  Traced(std::shared_ptr<CallTrail> trail, std::shared_ptr<Communicator> inner)
      : trail_(std::move(trail)), inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int ranks() const override { return inner_->ranks(); }

  void all_reduce(Stream& stream, const Tensor& values) override {
    trail_->add({Call::Kind::all_reduce, values.bytes()});
    inner_->all_reduce(stream, values);
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    trail_->add({Call::Kind::reduce_scatter, shard.bytes()});
    inner_->reduce_scatter(stream, whole, shard);
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    trail_->add({Call::Kind::all_gather, shard.bytes()});
    inner_->all_gather(stream, shard, whole);
  }

  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) override {
    trail_->add({Call::Kind::all_to_all, incoming.columns * element_bytes(incoming.type), incoming.rows});
    inner_->all_to_all(stream, outgoing, incoming);
  }

  std::vector<std::string> exchange(const std::string& message) override { return inner_->exchange(message); }
  void abort(int exit_status) override { inner_->abort(exit_status); }
  std::exception_ptr failure() const override { return inner_->failure(); }
  void set_patience(const Patience& patience) override { inner_->set_patience(patience); }
  void begin_step(int64_t step) override { inner_->begin_step(step); }

  const std::shared_ptr<CallTrail>& trail() const { return trail_; }
  Communicator& inner() const { return *inner_; }

 private:
  std::shared_ptr<CallTrail> trail_;  // Ends last, so that the end of MPI is watched too.
  std::shared_ptr<Communicator> inner_;
};

class WatchedJob final : public Traced {
 public:
  WatchedJob(std::shared_ptr<Communicator> job, std::shared_ptr<ControlPlane> plane,
             std::shared_ptr<Alarm> alarm)
      : Traced(std::make_shared<CallTrail>(std::move(plane)), std::move(job)), alarm_(std::move(alarm)) {}

  // Launchers kill all ranks once one has failed, so none leaves before rank 0 has printed its last word.
  ~WatchedJob() override {
    try {
      meet(Call::Kind::end, "");
    } catch (const std::exception&) {
      alarm_->exit_if_raised();
    }
  }

  std::vector<std::string> exchange(const std::string& message) override {
    return meet(Call::Kind::exchange, message);
  }

  void abort(int exit_status) override {
    if (plane() != nullptr) plane()->abort(exit_status);
    alarm_->exit_if_raised();
    // MPI would end this process, unless it finds that the job has failed already.
    if (!alarm_->options().may_exit) {
      alarm_->raise({SystemError("rank {} has aborted the job", rank()), JobFailure::already_reported});
    }
    inner().abort(exit_status);
  }

  std::exception_ptr failure() const override {
    const std::exception_ptr raised = alarm_->failure();
    return raised ? raised : inner().failure();
  }

  void set_patience(const Patience& patience) override {
    if (plane() != nullptr) plane()->set_patience(patience);
    inner().set_patience(patience);
  }

  void begin_step(int64_t step) override {
    if (plane() != nullptr) plane()->begin_step(step);
    inner().begin_step(step);
  }

 private:
  ControlPlane* plane() const { return trail()->plane(); }

  // The control plane compares calls a moment late. The digest keeps what they computed from being saved in
  // that moment, because every save is confirmed by an exchange.
  std::vector<std::string> meet(Call::Kind kind, const std::string& message) {
    if (const std::exception_ptr raised = alarm_->failure()) std::rethrow_exception(raised);
    trail()->add({kind});
    const std::string digest = fmt::format("{:016x}", trail()->digest());
    std::vector<std::string> messages = inner().exchange(digest + message);
    const std::string first_digest = messages.front().substr(0, digest.size());
    for (int sender = 0; sender < ranks(); ++sender) {
      if (!messages[sender].starts_with(first_digest)) throw_disagreement(sender);
      messages[sender].erase(0, digest.size());
    }
    return messages;
  }

  // Only the control plane knows which calls differ.
  [[noreturn]] void throw_disagreement(int other) {
    const auto deadline = std::chrono::steady_clock::now() + longest_wait_for_verdict;
    while (plane() != nullptr && !alarm_->failure() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(10ms);
    }
    alarm_->raise(
        {SystemError("ranks 0 and {} have called different collectives; {}", other, way_out_of_disagreement),
         0});
    std::rethrow_exception(alarm_->failure());
  }

  std::shared_ptr<Alarm> alarm_;
};

}  // namespace

std::unique_ptr<Communicator> make_watched_job(std::shared_ptr<Communicator> job,
                                               std::shared_ptr<ControlPlane> plane,
                                               std::shared_ptr<Alarm> alarm) {
  return std::make_unique<WatchedJob>(std::move(job), std::move(plane), std::move(alarm));
}

std::unique_ptr<Communicator> watch_with(Communicator& job, std::unique_ptr<Communicator> collectives) {
  const auto* watched = dynamic_cast<const WatchedJob*>(&job);
  if (watched == nullptr) return collectives;
  return std::make_unique<Traced>(watched->trail(), std::move(collectives));
}

bool moves_tensors(const Communicator& job) {
  const auto* watched = dynamic_cast<const WatchedJob*>(&job);
  return dynamic_cast<const ControlPlane*>(watched != nullptr ? &watched->inner() : &job) == nullptr;
}

}  // namespace zrun
