#include <condition_variable>
#include <mutex>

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
struct ThreadJob {
  explicit ThreadJob(int ranks) : messages(ranks), tensors(ranks), sends(ranks) {}

  ValueBarrier<std::string> messages;
  ValueBarrier<Tensor> tensors;
  ValueBarrier<std::vector<Transfer::Piece>> sends;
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

void receive_pieces(int rank, const Transfer& own, const std::vector<std::vector<Transfer::Piece>>& sends) {
  std::vector<size_t> next(sends.size());
  for (const auto& [sender, vector] : own.receives) {
    const std::vector<Transfer::Piece>& sent = sends[sender];
    size_t& index = next[sender];
    while (index < sent.size() && sent[index].peer != rank) ++index;
    expect(index < sent.size() && sent[index].vector.bytes() == vector.bytes(), "a send for each receive");
    copy_bytes(sent[index++].vector, vector);
  }
}

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<ThreadJob> job, int rank, int ranks)
      : job_(std::move(job)), rank_(rank), ranks_(ranks) {}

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

  void transfer(Stream& stream, Transfer pieces) override {
    stream.call([job = job_, rank = rank_, pieces = std::move(pieces)] {
      job->sends.share(rank, pieces.sends, [&](const auto& all) { receive_pieces(rank, pieces, all); });
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    std::vector<std::string> messages;
    job_->messages.share(rank_, message, [&](const std::vector<std::string>& all) { messages = all; });
    return messages;
  }

  void abort(int /*exit_status*/) override {
    job_->tensors.cancel();
    job_->sends.cancel();
    job_->messages.cancel();
  }

  std::exception_ptr failure() const override { return job_->messages.failure(); }

 private:
  template <class Read>
  void share(Stream& stream, const Tensor& own, const Read& read) {
    stream.call([job = job_, rank = rank_, own, read] { job->tensors.share(rank, own, read); });
  }

  std::shared_ptr<ThreadJob> job_;
  int rank_;
  int ranks_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int ranks) {
  const auto job = std::make_shared<ThreadJob>(ranks);
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators.push_back(std::make_unique<ThreadCommunicator>(job, rank, ranks));
  }
  return communicators;
}

}  // namespace zrun
