#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "comm/control_peer.h"
#include "comm/control_plane.h"
#include "comm/frame_reader.h"
#include "comm/switchboard.h"
#include "core/hash.h"
#include "core/host_name.h"

namespace zrun::control {

using MakeSwitchboard = std::function<std::unique_ptr<Switchboard>(Switchboard::Client&)>;

// What rank 0 and the others have in common. The virtual functions run on the switchboard's thread, with the
// lock held.
class Node : public ControlPlane, protected Switchboard::Client {
 public:
  Node(Rendezvous rendezvous, ControlHooks hooks, const MakeSwitchboard& make_board)
      : plan_(std::move(rendezvous)), hooks_(std::move(hooks)), board_(make_board(*this)) {}

  int rank() const override { return plan_.rank; }
  int ranks() const override { return plan_.ranks; }

  void join() {
    if (rank() == 0) {
      const uint16_t port = board().listen(plan_.loopback_only, plan_.ports);
      if (hooks_.on_listening) hooks_.on_listening(port);
    }
    board().start();
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, quiet_joining, [&] { return !is_joining(); })) {
      const std::string awaited = whom_joining_awaits();
      lock.unlock();
      if (hooks_.notify && !awaited.empty()) hooks_.notify("waiting for " + awaited);
      lock.lock();
    }
    await(lock, [&] { return all_joined_; });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    expect(std::ssize(message) < FrameReader::largest_frame / 2 / ranks(), "small messages between hosts");
    std::unique_lock lock(mutex_);
    if (!failure_) {
      post([this, message] {
        beat(take_progress());  // Calls that differ say more than an exchange that is left waiting.
        contribute(message);
      });
    }
    await(lock, [&] { return !gathered_.empty(); });
    return std::exchange(gathered_, {});
  }

  void abort(int exit_status) override {
    say_farewell([this, exit_status] {
      const std::string name = name_of(rank(), host_name());
      fail({failing_status(exit_status), name + " has failed; its own message says why"},
           JobFailure::already_reported);
    });
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, longest_farewell, [&] { return failure_.has_value(); });
  }

  std::exception_ptr failure() const override {
    const std::scoped_lock lock(mutex_);
    return failure_ ? std::make_exception_ptr(*failure_) : nullptr;
  }

  void set_patience(const Patience& patience) override {
    const std::scoped_lock lock(mutex_);
    peer_timeout_ = patience.silence.value_or(default_peer_timeout);
  }

  void begin_step(int64_t step) override {
    const std::scoped_lock lock(progress_mutex_);
    progress_.step = step;
  }

  void note(const Call& call) override {
    const std::scoped_lock lock(progress_mutex_);
    progress_.calls.emplace_back(call).step = progress_.step;
  }

 protected:
  virtual void receive(Line line, const proto::ControlMessage& message) = 0;
  virtual void lose(Line line, const std::string& cause) = 0;
  virtual void go_on_joining(std::chrono::milliseconds uptime) = 0;
  virtual std::string whom_joining_awaits() const = 0;
  virtual void beat(const Progress& progress) = 0;
  virtual void look_for_silence() = 0;
  virtual void contribute(const std::string& message) = 0;
  virtual void tell_peers(const Frame& frame) = 0;
  virtual bool has_peers() const = 0;

  const Rendezvous& plan() const { return plan_; }
  Switchboard& board() { return *board_; }
  double patience_seconds() const { return std::chrono::duration<double>(plan_.patience).count(); }
  bool is_joining() const { return !all_joined_ && !failure_; }
  void finish_joining() { all_joined_ = true; }
  void finish_exchange(std::vector<std::string> messages) { gathered_ = std::move(messages); }

  // The rest of peer_timeout is for the ranks and their launcher to end in.
  std::chrono::milliseconds silence_limit() const { return std::max(peer_timeout_ * 7 / 10, least_silence); }

  static ExitStatus failing_status(int status) {
    return status > 0 && status <= UINT8_MAX ? static_cast<ExitStatus>(status) : ExitStatus::failed;
  }

  void fail(const Error& error, int reporter = 0) {
    if (failure_ || has_left_) return;
    const JobFailure& failure = failure_.emplace(error, reporter);
    tell_peers(failure_frame(failure));
    if (hooks_.on_failure) hooks_.on_failure(failure);
  }

  void fail(const proto::Failure& told) {
    fail({failing_status(told.exit_status()), told.cause()}, told.reporter());
  }

  // `role` keeps one side's proof from serving as the other's.
  std::string proof(const char* role, const std::string& nonce) const {
    return sha256(plan_.token + sha256(plan_.token + role + nonce));
  }

  // For the destructor of the final class, whose members the switchboard's thread uses.
  void leave() {
    say_farewell([this] {
      has_left_ = true;
      tell_peers(leaving_frame());
    });
    board().stop();
  }

 private:
  static constexpr std::chrono::milliseconds longest_farewell = std::chrono::seconds(5);
  static constexpr std::chrono::milliseconds default_peer_timeout = std::chrono::seconds(10);
  static constexpr std::chrono::milliseconds heartbeat_period{200};
  static constexpr std::chrono::milliseconds least_silence = std::chrono::seconds(1);

  Progress take_progress() {
    const std::scoped_lock lock(progress_mutex_);
    return {progress_.step, std::exchange(progress_.calls, {})};
  }

  template <class Work>
  void locked(const Work& work) {
    const std::scoped_lock lock(mutex_);
    work();
    changed_.notify_all();
  }

  void post(const std::function<void()>& work) {
    board().post([this, work] { locked(work); });
  }

  // What has been achieved stays so, even if a failure has followed it.
  template <class Done>
  void await(std::unique_lock<std::mutex>& lock, const Done& done) {
    changed_.wait(lock, [&] { return done() || failure_; });
    if (!done() && failure_) throw JobFailure(*failure_);
  }

  // Rank 0's last word makes the others hang up, and that shows that all was heard.
  void say_farewell(const std::function<void()>& say) {
    std::unique_lock lock(mutex_);
    if (std::exchange(has_said_farewell_, true)) return;
    post(say);
    changed_.wait_for(lock, longest_farewell, [&] { return !has_peers(); });
  }

  void on_frame(Line line, const std::string& frame) override {
    proto::ControlMessage message;
    if (!message.ParseFromString(frame)) message.Clear();
    locked([&] { receive(line, message); });
  }

  void on_ended(Line line, const std::string& cause) override {
    locked([&] { lose(line, cause); });
  }

  void on_tick(std::chrono::milliseconds uptime) override {
    locked([&] {
      if (is_joining()) go_on_joining(uptime);
      if (uptime >= next_beat_) {
        next_beat_ = uptime + heartbeat_period;
        beat(take_progress());
      }
      look_for_silence();
    });
  }

  Rendezvous plan_;
  ControlHooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool all_joined_ = false;
  bool has_said_farewell_ = false;
  bool has_left_ = false;  // Then lines that close are no loss.
  std::vector<std::string> gathered_;
  std::optional<JobFailure> failure_;
  std::chrono::milliseconds peer_timeout_ = default_peer_timeout;
  std::chrono::milliseconds next_beat_{};
  std::mutex progress_mutex_;  // Apart, so that a step never waits for this thread's work.
  Progress progress_;          // Its calls are those since the last heartbeat.
  std::unique_ptr<Switchboard> board_;
};

// Rank 0, and any other.
std::unique_ptr<Node> make_hub(const Rendezvous& rendezvous, const ControlHooks& hooks,
                               const MakeSwitchboard& make_board);
std::unique_ptr<Node> make_member(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                  const MakeSwitchboard& make_board);

// Not yet joined. With a switchboard of one's own, it needs no sockets.
inline std::unique_ptr<Node> make_node(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                       const MakeSwitchboard& make_board) {
  return (rendezvous.rank == 0 ? make_hub : make_member)(rendezvous, hooks, make_board);
}

}  // namespace zrun::control
