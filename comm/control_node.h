#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "comm/control_messages.h"
#include "comm/control_plane.h"
#include "comm/frame_server.h"
#include "core/hash.h"
#include "core/host_name.h"

namespace zrun::control {

using MakeFrameServer = std::function<std::unique_ptr<FrameServer>(FrameServer::Handler&)>;

// The part of the control plane that rank 0 and the other ranks share. The protected virtual functions run on
// the frame server's thread, with the lock held.
class Node : public JobControl, protected FrameServer::Handler {
 public:
  Node(Rendezvous rendezvous, ControlHooks hooks, const MakeFrameServer& make_server)
      : plan_(std::move(rendezvous)), hooks_(std::move(hooks)), server_(make_server(*this)) {}

  int rank() const override { return plan_.rank; }
  int ranks() const override { return plan_.ranks; }

  void join() {
    if (rank() == 0) {
      const uint16_t port = server().listen(plan_.loopback_only, plan_.ports);
      if (hooks_.on_listening) hooks_.on_listening(port);
    }
    server().start();
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, join_notice_delay, [&] { return !is_joining(); })) {
      const std::string awaited = describe_missing_ranks();
      lock.unlock();
      if (hooks_.notify && !awaited.empty()) hooks_.notify("waiting for " + awaited);
      lock.lock();
    }
    await(lock, [&] { return all_joined_; });
  }

  std::vector<std::string> exchange(const std::string& message) override {
    expect(std::ssize(message) < FrameReader::max_frame_bytes / 2 / ranks(),
           "exchanged messages to be small");
    std::unique_lock lock(mutex_);
    if (!failure_) {
      post([this, message] {
        send_heartbeat(take_progress());  // A mismatch of calls explains more than a stuck exchange.
        contribute(message);
      });
    }
    await(lock, [&] { return !gathered_.empty(); });
    return std::exchange(gathered_, {});
  }

  void abort(int exit_status) override {
    disconnect_after([this, exit_status] {
      const std::string name = name_of(rank(), host_name());
      fail({failing_status(exit_status), name + " has failed; its own message says why"},
           JobFailure::already_reported);
    });
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, shutdown_timeout, [&] { return failure_.has_value(); });
  }

  std::exception_ptr failure() const override {
    const std::scoped_lock lock(mutex_);
    return failure_ ? std::make_exception_ptr(*failure_) : nullptr;
  }

  void set_timeouts(const Timeouts& timeouts) override {
    const std::scoped_lock lock(mutex_);
    peer_timeout_ = timeouts.peer.value_or(default_peer_timeout);
  }

  void begin_step(int64_t step) override {
    const std::scoped_lock lock(progress_mutex_);
    progress_.step = step;
  }

  void record(const Call& call) override {
    const std::scoped_lock lock(progress_mutex_);
    progress_.calls.emplace_back(call).step = progress_.step;
  }

 protected:
  virtual void receive(ConnectionId id, const proto::ControlMessage& message) = 0;
  virtual void on_lost(ConnectionId id, const std::string& cause) = 0;
  virtual void continue_joining(std::chrono::milliseconds uptime) = 0;
  virtual std::string describe_missing_ranks() const = 0;
  virtual void send_heartbeat(const Progress& progress) = 0;
  virtual void check_heartbeats() = 0;
  virtual void contribute(const std::string& message) = 0;
  virtual void broadcast(const Frame& frame) = 0;
  virtual bool has_peers() const = 0;

  const Rendezvous& plan() const { return plan_; }
  FrameServer& server() { return *server_; }
  double join_timeout_s() const { return std::chrono::duration<double>(plan_.join_timeout).count(); }
  bool is_joining() const { return !all_joined_ && !failure_; }
  void finish_joining() { all_joined_ = true; }
  void finish_exchange(std::vector<std::string> messages) { gathered_ = std::move(messages); }

  // The remaining 30% of peer_timeout is time for the ranks and their launcher to exit.
  std::chrono::milliseconds silence_limit() const {
    return std::max(peer_timeout_ * 7 / 10, min_silence_limit);
  }

  static ExitStatus failing_status(int status) {
    return status > 0 && status <= UINT8_MAX ? static_cast<ExitStatus>(status) : ExitStatus::failed;
  }

  void fail(const Error& error, int reporter = 0) {
    if (failure_ || has_left_) return;
    const JobFailure& failure = failure_.emplace(error, reporter);
    broadcast(make_frame([&](proto::ControlMessage& out) {
      out.mutable_failure()->set_exit_status(static_cast<int>(failure.status()));
      out.mutable_failure()->set_cause(failure.what());
      out.mutable_failure()->set_reporter(reporter);
    }));
    if (hooks_.on_failure) hooks_.on_failure(failure);
  }

  void fail(const proto::Failure& told) {
    fail({failing_status(told.exit_status()), told.cause()}, told.reporter());
  }

  // `role` prevents one side's proof from being replayed as the other side's.
  std::string proof(const char* role, const std::string& nonce) const {
    return sha256(plan_.token + sha256(plan_.token + role + nonce));
  }

  // The derived class's destructor must call this, because the server's thread uses that class's members.
  void leave() {
    disconnect_after([this] {
      has_left_ = true;
      broadcast(make_frame([](proto::ControlMessage& out) { out.set_leaving(true); }));
    });
    server().stop();
  }

 private:
  static constexpr std::chrono::milliseconds shutdown_timeout = std::chrono::seconds(5);
  static constexpr std::chrono::milliseconds default_peer_timeout = std::chrono::seconds(10);
  static constexpr std::chrono::milliseconds heartbeat_period{200};
  static constexpr std::chrono::milliseconds min_silence_limit = std::chrono::seconds(1);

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
    server().post([this, work] { locked(work); });
  }

  // An operation that has completed succeeds, even if a failure has followed it.
  template <class Done>
  void await(std::unique_lock<std::mutex>& lock, const Done& done) {
    changed_.wait(lock, [&] { return done() || failure_; });
    if (!done() && failure_) throw JobFailure(*failure_);
  }

  // The other ranks disconnect on rank 0's last message, which shows that they have received everything.
  void disconnect_after(const std::function<void()>& last_send) {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_disconnecting_, true)) return;
    post(last_send);
    changed_.wait_for(lock, shutdown_timeout, [&] { return !has_peers(); });
  }

  void on_frame(ConnectionId id, const std::string& frame) override {
    proto::ControlMessage message;
    if (!message.ParseFromString(frame)) message.Clear();
    locked([&] { receive(id, message); });
  }

  void on_ended(ConnectionId id, const std::string& cause) override {
    locked([&] { on_lost(id, cause); });
  }

  void on_tick(std::chrono::milliseconds uptime) override {
    locked([&] {
      if (is_joining()) continue_joining(uptime);
      if (uptime >= next_heartbeat_) {
        next_heartbeat_ = uptime + heartbeat_period;
        send_heartbeat(take_progress());
      }
      check_heartbeats();
    });
  }

  Rendezvous plan_;
  ControlHooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool all_joined_ = false;
  bool is_disconnecting_ = false;
  bool has_left_ = false;  // After that, a closed connection is not a lost rank.
  std::vector<std::string> gathered_;
  std::optional<JobFailure> failure_;
  std::chrono::milliseconds peer_timeout_ = default_peer_timeout;
  std::chrono::milliseconds next_heartbeat_{};
  // A separate mutex, so that a training step never waits for the server's thread.
  std::mutex progress_mutex_;
  Progress progress_;  // Holds the calls since the last heartbeat.
  std::unique_ptr<FrameServer> server_;
};

// Rank 0 is the coordinator, and every other rank is a member. The nodes have not joined yet. Tests pass
// their own frame server, which needs no sockets.
std::unique_ptr<Node> make_coordinator(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                       const MakeFrameServer& make_server);
std::unique_ptr<Node> make_member(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                  const MakeFrameServer& make_server);

}  // namespace zrun::control
