#include <condition_variable>
#include <map>
#include <mutex>
#include <numeric>

#include "comm/communicator.h"

namespace zrun {
namespace {

// A barrier at which each rank publishes a value, and keeps it unchanged until all ranks have read it.
template <class Value>
class ValueBarrier {
 public:
  explicit ValueBarrier(int ranks) : values_(ranks) {}

  // Either all ranks read or none does. No rank returns while another reads, because it may then free its
  // value.
  template <class Read>
  void share(int rank, const Value& value, const Read& read) {
    publish(rank, value);
    try {
      read(values_);
    } catch (...) {
      wait_for_readers();
      throw;
    }
    wait_for_readers();
  }

  void cancel() {
    const std::scoped_lock lock(mutex_);
    cancelled_ = true;
    changed_.notify_all();
  }

  std::exception_ptr failure() {
    const std::scoped_lock lock(mutex_);
    return cancelled_ ? std::make_exception_ptr(cancellation()) : nullptr;
  }

 private:
  static SystemError cancellation() { return SystemError("another rank failed"); }

  void publish(int rank, const Value& value) {
    std::unique_lock lock(mutex_);
    if (cancelled_) throw cancellation();
    values_[rank] = value;
    const int64_t goal = arrive();
    changed_.wait(lock, [&] { return arrivals_ >= goal || cancelled_; });
    if (arrivals_ < goal) throw cancellation();
  }

  void wait_for_readers() {
    std::unique_lock lock(mutex_);
    const int64_t goal = arrive();
    changed_.wait(lock, [&] { return arrivals_ >= goal; });
  }

  // Returns the arrival count at which all ranks have arrived.
  int64_t arrive() {
    const int64_t goal = round_up(++arrivals_, std::ssize(values_));
    if (arrivals_ == goal) changed_.notify_all();
    return goal;
  }

  std::vector<Value> values_;
  std::mutex mutex_;  // Guards arrivals_ and cancelled_.
  std::condition_variable changed_;
  int64_t arrivals_ = 0;
  bool cancelled_ = false;
};

// The state that all ranks of a job share.
class ThreadJob {
 public:
  explicit ThreadJob(int ranks) : messages_(ranks) {}

  ValueBarrier<std::string>& messages() { return messages_; }

  ValueBarrier<Tensor>& tensors(const std::vector<int>& members) {
    const std::scoped_lock lock(mutex_);
    ValueBarrier<Tensor>& barrier =
        tensors_.try_emplace(members, static_cast<int>(members.size())).first->second;
    if (messages_.failure()) barrier.cancel();
    return barrier;
  }

  void cancel() {
    const std::scoped_lock lock(mutex_);
    for (auto& [members, barrier] : tensors_) barrier.cancel();
    messages_.cancel();
  }

 private:
  ValueBarrier<std::string> messages_;
  std::mutex mutex_;
  std::map<std::vector<int>, ValueBarrier<Tensor>> tensors_;  // By group.
};

void copy_bytes(const Tensor& from, const Tensor& to) {
  if (from.data != to.data) std::copy_n(from.data, from.bytes(), to.data);
}

// Each element is read from every rank before it is written, so `sum` may be one of the parts.
void add_parts(const std::vector<Tensor>& wholes, Range part, const Tensor& sum) {
  if (wholes.size() == 1) {
    copy_bytes(wholes[0].slice(part), sum);
    return;
  }
  for (int64_t i = part.begin; i < part.end; ++i) {
    float total = 0;
    for (const Tensor& whole : wholes) total += whole.row<float>()[i];
    sum.row<float>()[i - part.begin] = total;
  }
}

// `Base` is Collectives for a sub-group, and Communicator for the whole job.
template <class Base>
class ThreadCollectives : public Base {
 public:
  ThreadCollectives(const std::shared_ptr<ThreadJob>& job, const std::vector<int>& members, int job_rank)
      : barrier_(job, &job->tensors(members)),
        rank_(rank_in_group(members, job_rank)),
        ranks_(static_cast<int>(members.size())) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void all_reduce(Stream& stream, const Tensor& values) override {
    const Range part{values.elements() * rank_ / ranks_, values.elements() * (rank_ + 1) / ranks_};
    share(stream, values, [=](const std::vector<Tensor>& all) {
      add_parts(all, part, values.slice(part));
      for (const Tensor& other : all) copy_bytes(values.slice(part), other.slice(part));
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    const Range part = Range{0, shard.elements()}.shifted(shard.elements() * rank_);
    share(stream, whole, [=](const std::vector<Tensor>& all) { add_parts(all, part, shard); });
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    const Tensor parts = whole.shaped(ranks_, shard.elements());
    share(stream, shard, [=](const std::vector<Tensor>& all) {
      for (int64_t owner = 0; owner < parts.rows; ++owner) {
        copy_bytes(all[owner], parts.row_range({owner, owner + 1}));
      }
    });
  }

  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) override {
    share(stream, outgoing, [incoming, rank = rank_](const std::vector<Tensor>& all) {
      for (int64_t sender = 0; sender < incoming.rows; ++sender) {
        if (sender == rank) continue;
        copy_bytes(all[sender].row_range({rank, rank + 1}), incoming.row_range({sender, sender + 1}));
      }
    });
  }

 private:
  template <class Read>
  void share(Stream& stream, const Tensor& own, const Read& read) {
    stream.call([barrier = barrier_, rank = rank_, own, read] { barrier->share(rank, own, read); });
  }

  std::shared_ptr<ValueBarrier<Tensor>> barrier_;
  int rank_;
  int ranks_;
};

class ThreadCommunicator final : public ThreadCollectives<Communicator> {
 public:
  ThreadCommunicator(const std::shared_ptr<ThreadJob>& job, const std::vector<int>& all_ranks, int rank)
      : ThreadCollectives(job, all_ranks, rank), job_(job) {}

  std::vector<std::string> exchange(const std::string& message) override {
    std::vector<std::string> messages;
    job_->messages().share(rank(), message, [&](const std::vector<std::string>& all) { messages = all; });
    return messages;
  }

  void abort(int /*exit_status*/) override { job_->cancel(); }
  std::exception_ptr failure() const override { return job_->messages().failure(); }

  std::unique_ptr<Collectives> make_group(const std::vector<int>& members) override {
    return std::make_unique<ThreadCollectives<Collectives>>(job_, members, rank());
  }

 private:
  std::shared_ptr<ThreadJob> job_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int ranks) {
  const auto job = std::make_shared<ThreadJob>(ranks);
  std::vector<int> all_ranks(ranks);
  std::iota(all_ranks.begin(), all_ranks.end(), 0);
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (const int rank : all_ranks) {
    communicators.push_back(std::make_unique<ThreadCommunicator>(job, all_ranks, rank));
  }
  return communicators;
}

}  // namespace zrun
