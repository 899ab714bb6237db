#include <fmt/ranges.h>

#include "comm/control_node.h"

namespace zrun::control {
namespace {

using namespace std::chrono_literals;
using proto::ControlMessage;
using std::chrono::milliseconds;

// Any rank other than 0. It communicates only with rank 0.
class Member final : public Node {
 public:
  Member(const Rendezvous& rendezvous, const ControlHooks& hooks, const MakeFrameServer& make_server)
      : Node(rendezvous, hooks, make_server) {
    for (const std::string& address : plan().addresses) {
      for (const uint16_t port : plan().ports) routes_.push_back({address, port});
    }
  }
  ~Member() override { leave(); }

 private:
  // An address and port at which rank 0 may be listening.
  struct Route {
    std::string address;
    uint16_t port = 0;
    std::optional<ConnectionId> id;
    std::string nonce;  // Empty until challenged.
    std::string outcome = "no answer";
    bool was_answered = false;
  };

  // Once this rank is admitted, rank 0 enforces the timeout, because it knows which ranks are missing.
  void continue_joining(milliseconds uptime) override {
    if (coordinator_) return;
    if (uptime >= plan().join_timeout) {
      give_up();
    } else if (uptime >= next_try_) {
      next_try_ = uptime + std::min<milliseconds>(uptime / 8, 2s);
      for (Route& route : routes_) {
        if (!route.id) route.id = server().connect(route.address, route.port);
      }
    }
  }

  void give_up() {
    std::vector<std::string> outcomes;
    outcomes.reserve(routes_.size());
    for (const Route& route : routes_) {
      outcomes.push_back(fmt::format("{} port {}: {}", route.address, route.port, route.outcome));
    }
    const std::string message = fmt::format(
        "{} did not find rank 0 within {:g} s ({}); check that it started, set ZRUN_MASTER_ADDR and "
        "ZRUN_MASTER_PORT to a reachable address, or raise ZRUN_JOIN_TIMEOUT",
        name_of(rank(), host_name()), join_timeout_s(), fmt::join(outcomes, "; "));
    fail({ExitStatus::try_again, message}, rank());
  }

  std::string describe_missing_ranks() const override {
    return coordinator_ ? "" : fmt::format("rank 0 to admit {}", name_of(rank(), host_name()));
  }

  void send_heartbeat(const Progress& progress) override {
    broadcast(heartbeat_frame(progress.step, progress.calls));
  }

  // The backup reporter times out first, because the launcher may kill it as soon as another rank exits.
  void check_heartbeats() override {
    const milliseconds limit = silence_limit() + (rank() == backup_reporter_ ? 0ms : silence_limit() / 10);
    if (const std::optional<ConnectionId> coordinator = coordinator_;
        !coordinator || server().silence(*coordinator) <= limit) {
      return;
    }
    fail(rank_0_.lost_error(silent_for(silence_limit())), backup_reporter_);
    coordinator_.reset();
  }

  void receive(ConnectionId id, const ControlMessage& message) override {
    if (id != coordinator_) {
      handshake(id, message);
    } else if (message.has_heartbeat()) {
      rank_0_.update(progress_in(message.heartbeat()));
    } else if (message.has_all_joined()) {
      backup_reporter_ = message.all_joined().deputy();
      finish_joining();
    } else if (message.contributions().by_rank_size() == ranks()) {
      exchanging_ = false;
      finish_exchange({message.contributions().by_rank().begin(), message.contributions().by_rank().end()});
    } else {
      server().close(id);
      coordinator_.reset();
      if (message.has_failure()) {
        fail(message.failure());
      } else if (!message.has_leaving()) {
        fail(rank_0_.lost_error(disconnected("it does not speak zrun's protocol")), rank());
      } else if (exchanging_) {
        fail(exited_early(rank_0_.name), backup_reporter_);
      }
    }
  }

  void handshake(ConnectionId id, const ControlMessage& message) {
    const auto route = std::ranges::find(routes_, std::optional(id), &Route::id);
    if (route == routes_.end()) return;
    if (message.has_challenge() && route->nonce.empty()) {
      route->nonce = random_token();
      server().send(id, make_frame([&](ControlMessage& out) {
                      proto::Hello& hello = *out.mutable_hello();
                      hello.set_protocol_version(protocol_version);
                      hello.set_proof(proof("member", message.challenge().nonce()));
                      hello.set_nonce(route->nonce);
                      hello.set_rank(rank());
                      hello.set_ranks(ranks());
                      hello.set_host(host_name());
                    }));
    } else if (is_joining() && !route->nonce.empty() &&
               message.welcome().proof() == proof("hub", route->nonce)) {
      coordinator_ = id;
      rank_0_.name = name_of(0, message.welcome().host());
      server().trust(id);
      for (const Route& other : std::exchange(routes_, {})) {
        if (other.id && other.id != coordinator_) server().close(*other.id);
      }
    } else {
      server().close(id);
      on_lost(id, message.has_refusal() ? message.refusal() : "another program answers on that port");
    }
  }

  void on_lost(ConnectionId id, const std::string& cause) override {
    if (id == coordinator_) {
      coordinator_.reset();
      fail(rank_0_.lost_error(disconnected(cause)), backup_reporter_);
    }
    for (Route& route : routes_) {
      if (route.id != id) continue;
      // Keep a refusal: it explains more than the errors that follow once rank 0 stops listening.
      if (!route.nonce.empty() || !route.was_answered) route.outcome = cause;
      route.was_answered = route.was_answered || !route.nonce.empty();
      route.id.reset();
      route.nonce.clear();
    }
  }

  void contribute(const std::string& message) override {
    exchanging_ = true;
    if (!coordinator_) fail(exited_early(rank_0_.name), backup_reporter_);
    broadcast(make_frame([&](ControlMessage& out) { out.set_contribution(message); }));
  }

  void broadcast(const Frame& frame) override {
    if (const std::optional<ConnectionId> coordinator = coordinator_) server().send(*coordinator, frame);
  }

  bool has_peers() const override { return coordinator_.has_value(); }

  std::vector<Route> routes_;
  milliseconds next_try_{};
  std::optional<ConnectionId> coordinator_;
  Peer rank_0_;
  int backup_reporter_ = rank();
  bool exchanging_ = false;
};

}  // namespace

std::unique_ptr<Node> make_member(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                  const MakeFrameServer& make_server) {
  return std::make_unique<Member>(rendezvous, hooks, make_server);
}

}  // namespace zrun::control
