#include <fmt/ranges.h>

#include "comm/control_node.h"

namespace zrun::control {
namespace {

using namespace std::chrono_literals;
using proto::ControlMessage;
using std::chrono::milliseconds;

// Any rank but 0. It talks to rank 0 alone.
class Member final : public Node {
 public:
  Member(const Rendezvous& rendezvous, const ControlHooks& hooks, const MakeSwitchboard& make_board)
      : Node(rendezvous, hooks, make_board) {
    for (const std::string& address : plan().addresses) {
      for (const uint16_t port : plan().ports) routes_.push_back({address, port});
    }
  }
  ~Member() override { leave(); }

 private:
  // A place where rank 0 may be.
  struct Route {
    std::string address;
    uint16_t port = 0;
    std::optional<Line> line;
    std::string nonce;  // Empty until challenged.
    std::string outcome = "no answer";
    bool was_answered = false;
  };

  // Once it has been welcomed, rank 0 keeps the deadline, for it knows who is missing.
  void go_on_joining(milliseconds uptime) override {
    if (hub_) return;
    if (uptime >= plan().patience) {
      give_up();
    } else if (uptime >= next_try_) {
      next_try_ = uptime + std::min<milliseconds>(uptime / 8, 2s);
      for (Route& route : routes_) {
        if (!route.line) route.line = board().dial(route.address, route.port);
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
        "ZRUN_MASTER_PORT to a way that is open, or raise ZRUN_JOIN_TIMEOUT",
        name_of(rank(), host_name()), patience_seconds(), fmt::join(outcomes, "; "));
    fail({ExitStatus::try_again, message}, rank());
  }

  std::string whom_joining_awaits() const override {
    return hub_ ? "" : fmt::format("rank 0 to admit {}", name_of(rank(), host_name()));
  }

  void beat(const Progress& progress) override { tell_peers(heartbeat_frame(progress.step, progress.calls)); }

  // The deputy comes first, because the launcher may kill it as soon as another rank has ended.
  void look_for_silence() override {
    const milliseconds limit = silence_limit() + (rank() == deputy_ ? 0ms : silence_limit() / 10);
    if (const std::optional<Line> hub = hub_; !hub || board().silence(*hub) <= limit) return;
    fail(rank_0_.loss(silent_for(silence_limit())), deputy_);
    hub_.reset();
  }

  void receive(Line line, const ControlMessage& message) override {
    if (line != hub_) {
      introduce(line, message);
    } else if (message.has_heartbeat()) {
      rank_0_.hear(progress_in(message.heartbeat()));
    } else if (message.has_all_joined()) {
      deputy_ = message.all_joined().deputy();
      finish_joining();
    } else if (message.contributions().by_rank_size() == ranks()) {
      exchanging_ = false;
      finish_exchange({message.contributions().by_rank().begin(), message.contributions().by_rank().end()});
    } else {
      board().hang_up(line);
      hub_.reset();
      if (message.has_failure()) {
        fail(message.failure());
      } else if (!message.has_leaving()) {
        fail(rank_0_.loss(cut_off("it does not speak zrun's protocol")), rank());
      } else if (exchanging_) {
        fail(early_end_of(rank_0_.name), deputy_);
      }
    }
  }

  void introduce(Line line, const ControlMessage& message) {
    const auto route = std::ranges::find(routes_, std::optional(line), &Route::line);
    if (route == routes_.end()) return;
    if (message.has_challenge() && route->nonce.empty()) {
      route->nonce = random_token();
      board().send(line, make_frame([&](ControlMessage& out) {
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
      hub_ = line;
      rank_0_.name = name_of(0, message.welcome().host());
      board().trust(line);
      for (const Route& other : std::exchange(routes_, {})) {
        if (other.line && other.line != hub_) board().hang_up(*other.line);
      }
    } else {
      board().hang_up(line);
      lose(line, message.has_refusal() ? message.refusal() : "another program answers");
    }
  }

  void lose(Line line, const std::string& cause) override {
    if (line == hub_) {
      hub_.reset();
      fail(rank_0_.loss(cut_off(cause)), deputy_);
    }
    for (Route& route : routes_) {
      if (route.line != line) continue;
      // A refusal says more than whatever happens once its sender has stopped listening.
      if (!route.nonce.empty() || !route.was_answered) route.outcome = cause;
      route.was_answered = route.was_answered || !route.nonce.empty();
      route.line.reset();
      route.nonce.clear();
    }
  }

  void contribute(const std::string& message) override {
    exchanging_ = true;
    if (!hub_) fail(early_end_of(rank_0_.name), deputy_);
    tell_peers(make_frame([&](ControlMessage& out) { out.set_contribution(message); }));
  }

  void tell_peers(const Frame& frame) override {
    if (const std::optional<Line> hub = hub_) board().send(*hub, frame);
  }

  bool has_peers() const override { return hub_.has_value(); }

  std::vector<Route> routes_;
  milliseconds next_try_{};
  std::optional<Line> hub_;
  Peer rank_0_;
  int deputy_ = rank();
  bool exchanging_ = false;
};

}  // namespace

std::unique_ptr<Node> make_member(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                  const MakeSwitchboard& make_board) {
  return std::make_unique<Member>(rendezvous, hooks, make_board);
}

}  // namespace zrun::control
