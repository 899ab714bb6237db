#include "comm/thread_communicator.h"

#include <condition_variable>
#include <mutex>

namespace zrun {
namespace {

// A place where each rank shows a value, and keeps it unchanged until all have looked.
template <class Value>
class Meeting {
 public:
  explicit Meeting(int ranks) : values_(ranks) {}

  // All ranks look or none does. None leaves while another looks, for it may then free what it has shown.
  template <class Look>
  void attend(int rank, const Value& value, const Look& look) {
    show(rank, value);
    try {
      look(values_);
    } catch (...) {
      await_all_looks();
      throw;
    }
    await_all_looks();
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

  void show(int rank, const Value& value) {
    std::unique_lock lock(mutex_);
    if (cancelled_) throw cancellation();
    values_[rank] = value;
    const int64_t goal = arrive();
    changed_.wait(lock, [&] { return arrivals_ >= goal || cancelled_; });
    if (arrivals_ < goal) throw cancellation();
  }

  void await_all_looks() {
    std::unique_lock lock(mutex_);
    const int64_t goal = arrive();
    changed_.wait(lock, [&] { return arrivals_ >= goal; });
  }

  // Returns the count of arrivals at which everyone is here.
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

struct Group {
  explicit Group(int ranks) : tensors(ranks), messages(ranks) {}
  Meeting<Tensor> tensors;
  Meeting<std::string> messages;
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

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Group> group, int rank, int ranks)
      : group_(std::move(group)), rank_(rank), ranks_(ranks) {}

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }

  void all_reduce(Stream& stream, const Tensor& values) override {
    const Range part{values.elements() * rank_ / ranks_, values.elements() * (rank_ + 1) / ranks_};
    meet(stream, values, [=](const std::vector<Tensor>& all) {
      add_parts(all, part, values.slice(part));
      for (const Tensor& other : all) copy_bytes(values.slice(part), other.slice(part));
    });
  }

  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    const Range part = Range{0, shard.elements()}.shifted(shard.elements() * rank_);
    meet(stream, whole, [=](const std::vector<Tensor>& all) { add_parts(all, part, shard); });
  }

  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    const Tensor parts = whole.shaped(ranks_, shard.elements());
    meet(stream, shard, [=](const std::vector<Tensor>& all) {
      for (int64_t owner = 0; owner < parts.rows; ++owner) {
        copy_bytes(all[owner], parts.row_range({owner, owner + 1}));
      }
    });
  }

  void all_to_all(Stream& stream, const Tensor& outgoing, const Tensor& incoming) override {
    meet(stream, outgoing, [incoming, rank = rank_](const std::vector<Tensor>& all) {
      for (int64_t sender = 0; sender < incoming.rows; ++sender) {
        if (sender == rank) continue;
        copy_bytes(all[sender].row_range({rank, rank + 1}), incoming.row_range({sender, sender + 1}));
      }
    });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    std::vector<std::string> messages;
    group_->messages.attend(rank_, message, [&](const std::vector<std::string>& all) { messages = all; });
    return messages;
  }

  void abort(int /*exit_status*/) override {
    group_->tensors.cancel();
    group_->messages.cancel();
  }

  std::exception_ptr failure() const override { return group_->messages.failure(); }

 private:
  template <class Look>
  void meet(Stream& stream, const Tensor& shown, const Look& look) {
    stream.call([group = group_, rank = rank_, shown, look] { group->tensors.attend(rank, shown, look); });
  }

  std::shared_ptr<Group> group_;
  int rank_;
  int ranks_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int ranks) {
  const auto group = std::make_shared<Group>(ranks);
  std::vector<std::unique_ptr<Communicator>> communicators;
  communicators.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    communicators.push_back(std::make_unique<ThreadCommunicator>(group, rank, ranks));
  }
  return communicators;
}

}  // namespace zrun
