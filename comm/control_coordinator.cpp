#include <fmt/ranges.h>

#include <map>
#include <set>

#include "comm/control_node.h"

namespace zrun::control {
namespace {

using proto::ControlMessage;
using std::chrono::milliseconds;

// Rank 0. It admits the other ranks, compares their calls and relays their messages.
class Coordinator final : public Node {
 public:
  Coordinator(const Rendezvous& rendezvous, const ControlHooks& hooks, const MakeFrameServer& make_server)
      : Node(rendezvous, hooks, make_server), states_(ranks()), ledger_(ranks()) {
    states_[0].host = host_name();
    states_[0].name = name_of(0, states_[0].host);
  }
  ~Coordinator() override { leave(); }

 private:
  struct RankState : Peer {
    std::string host;
    bool has_left = false;
    std::optional<std::string> contribution;
  };

  void on_accepted(ConnectionId id) override {
    const std::string& nonce = nonces_[id] = random_token();
    server().send(id, make_frame([&](ControlMessage& out) { out.mutable_challenge()->set_nonce(nonce); }));
  }

  void receive(ConnectionId id, const ControlMessage& message) override {
    const auto member = members_.find(id);
    if (member == members_.end()) {
      authenticate(id, message);
    } else if (message.has_heartbeat()) {
      compare_calls(member->second, progress_in(message.heartbeat()));
    } else if (message.has_contribution()) {
      states_[member->second].contribution = message.contribution();
      advance_exchange();
    } else if (message.has_leaving()) {
      states_[member->second].has_left = true;
      advance_exchange();
    } else if (message.has_failure()) {
      fail(message.failure());
    } else {
      server().close(id);
      on_lost(id, "it does not speak zrun's protocol");
    }
  }

  // A connection gets one attempt to authenticate.
  void authenticate(ConnectionId id, const ControlMessage& message) {
    const auto nonce = nonces_.extract(id);
    const proto::Hello& hello = message.hello();
    if (!nonce || !message.has_hello() || !is_joining()) {
      server().close(id);
    } else if (hello.proof() != proof("member", nonce.mapped())) {
      refuse(id, "it belongs to another job, or has another ZRUN_JOB_SECRET");
    } else if (hello.protocol_version() != protocol_version || hello.ranks() != ranks() || hello.rank() < 1 ||
               hello.rank() >= ranks()) {
      const SystemError error(
          "{} differs from rank 0 in its version of zrun or its number of ranks; start all ranks with the "
          "same command and build",
          name_of(hello.rank(), hello.host()));
      refuse(id, error.what());
      fail(error);
    } else if (!states_[hello.rank()].name.empty()) {
      // This is not a job failure: a rank that tries several addresses may connect more than once.
      refuse(id, fmt::format("{} has already joined", states_[hello.rank()].name));
    } else {
      admit(id, hello);
    }
  }

  void refuse(ConnectionId id, const std::string& reason) {
    server().send(id, make_frame([&](ControlMessage& out) { out.set_refusal(reason); }));
  }

  void admit(ConnectionId id, const proto::Hello& hello) {
    members_[id] = hello.rank();
    states_[hello.rank()].name = name_of(hello.rank(), hello.host());
    states_[hello.rank()].host = hello.host();
    server().trust(id);
    server().send(id, make_frame([&](ControlMessage& out) {
                    out.mutable_welcome()->set_proof(proof("hub", hello.nonce()));
                    out.mutable_welcome()->set_host(host_name());
                  }));
    start_if_complete();
  }

  void start_if_complete() {
    if (std::ssize(members_) < ranks() - 1) return;
    server().stop_listening();
    // If rank 0's whole host is lost, only a rank on another host can report it.
    const auto elsewhere =
        std::ranges::find_if(states_, [&](const RankState& state) { return state.host != states_[0].host; });
    const int backup_reporter =
        elsewhere == states_.end() ? 1 : static_cast<int>(elsewhere - states_.begin());
    broadcast(
        make_frame([&](ControlMessage& out) { out.mutable_all_joined()->set_deputy(backup_reporter); }));
    finish_joining();
  }

  void continue_joining(milliseconds uptime) override {
    start_if_complete();
    if (!is_joining() || uptime < plan().join_timeout) return;
    fail({ExitStatus::try_again,
          fmt::format(
              "{} did not join {} within {:g} s; check that all ranks started and can reach it (set "
              "ZRUN_MASTER_ADDR and ZRUN_MASTER_PORT to choose the address), or raise ZRUN_JOIN_TIMEOUT",
              describe_missing_ranks(), states_[0].name, join_timeout_s())});
  }

  std::string describe_missing_ranks() const override {
    constexpr size_t max_listed = 16;
    std::vector<int> missing;
    for (int other = 1; other < ranks(); ++other) {
      if (states_[other].name.empty()) missing.push_back(other);
    }
    const size_t count = missing.size();
    missing.resize(std::min(count, max_listed));
    return fmt::format("{} {}{} of {}", count == 1 ? "rank" : "ranks", fmt::join(missing, ", "),
                       count > max_listed ? fmt::format(" and {} more", count - max_listed) : "", ranks());
  }

  void send_heartbeat(const Progress& progress) override {
    compare_calls(0, progress);
    broadcast(heartbeat_frame(progress.step, {&states_[0].last_call, 1}));
  }

  void compare_calls(int caller, const Progress& progress) {
    states_[caller].update(progress);
    for (const Call& call : progress.calls) {
      const std::optional<CallLedger::Entry> other = ledger_.add(caller, call);
      if (!other) continue;
      const auto describe_entry = [&](const CallLedger::Entry& entry) {
        return fmt::format("{} has reached {} {}", states_[entry.rank].name, describe(entry.call),
                           describe_step(entry.call.step));
      };
      std::array<CallLedger::Entry, 2> both{*other, {caller, call}};
      if (caller < other->rank) std::swap(both[0], both[1]);
      fail(SystemError("the ranks disagree: {}, but {}; {}", describe_entry(both[0]), describe_entry(both[1]),
                       mismatch_advice));
    }
  }

  // The silent rank is told too. A launcher resumes a stopped process in order to end it, and that process
  // must not report the other ranks as lost.
  void check_heartbeats() override {
    for (const auto& [id, member] : std::map(members_)) {
      if (server().silence(id) <= silence_limit()) continue;
      if (!states_[member].has_left) {
        fail(is_isolated() ? states_[0].lost_error(
                                 "it receives nothing from any other host; check its network, and run again")
                           : states_[member].lost_error(silent_for(silence_limit())));
      }
      members_.erase(id);
    }
  }

  // If several hosts fall silent together, the cause is more likely this host's network.
  bool is_isolated() {
    std::set<std::string> silent_hosts;
    for (const auto& [id, member] : members_) {
      if (states_[member].host == states_[0].host) continue;
      if (server().silence(id) <= silence_limit() / 2) return false;
      silent_hosts.insert(states_[member].host);
    }
    return silent_hosts.size() > 1;
  }

  void on_lost(ConnectionId id, const std::string& cause) override {
    nonces_.erase(id);
    const auto member = members_.extract(id);
    if (member && !states_[member.mapped()].has_left) {
      fail(states_[member.mapped()].lost_error(disconnected(cause)));
    }
  }

  void contribute(const std::string& message) override {
    states_[0].contribution = message;
    advance_exchange();
  }

  void advance_exchange() {
    const auto has_contributed = [](const RankState& state) { return state.contribution.has_value(); };
    if (std::ranges::none_of(states_, has_contributed)) return;
    if (const auto gone = std::ranges::find_if(states_, &RankState::has_left); gone != states_.end()) {
      fail(exited_early(gone->name));
    } else if (std::ranges::all_of(states_, has_contributed)) {
      std::vector<std::string> messages;
      messages.reserve(states_.size());
      for (RankState& state : states_) messages.push_back(std::exchange(state.contribution, {}).value_or(""));
      broadcast(make_frame([&](ControlMessage& out) {
        for (const std::string& message : messages) out.mutable_contributions()->add_by_rank(message);
      }));
      finish_exchange(std::move(messages));
    }
  }

  void broadcast(const Frame& frame) override {
    for (const auto& member : members_) server().send(member.first, frame);
  }

  bool has_peers() const override { return !members_.empty(); }

  std::vector<RankState> states_;
  CallLedger ledger_;
  std::map<ConnectionId, int> members_;         // The rank behind each connection.
  std::map<ConnectionId, std::string> nonces_;  // For connections that have not authenticated yet.
};

}  // namespace

std::unique_ptr<Node> make_coordinator(const Rendezvous& rendezvous, const ControlHooks& hooks,
                                       const MakeFrameServer& make_server) {
  return std::make_unique<Coordinator>(rendezvous, hooks, make_server);
}

}  // namespace zrun::control
