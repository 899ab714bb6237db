#include <fmt/ranges.h>

#include <map>
#include <set>

#include "comm/control_node.h"

namespace zrun::control {
namespace {

using proto::ControlMessage;
using std::chrono::milliseconds;

// Rank 0, which admits the others, compares their calls and passes on what they say.
class Hub final : public Node {
 public:
  Hub(const Rendezvous& rendezvous, const ControlHooks& hooks, const MakeSwitchboard& make_board)
      : Node(rendezvous, hooks, make_board), seats_(ranks()), ledger_(ranks()) {
    seats_[0].host = host_name();
    seats_[0].name = name_of(0, seats_[0].host);
  }
  ~Hub() override { leave(); }

 private:
  struct Seat : Peer {
    std::string host;
    bool has_left = false;
    std::optional<std::string> contribution;
  };

  void on_accepted(Line line) override {
    const std::string& nonce = nonces_[line] = random_token();
    board().send(line, make_frame([&](ControlMessage& out) { out.mutable_challenge()->set_nonce(nonce); }));
  }

  void receive(Line line, const ControlMessage& message) override {
    const auto member = members_.find(line);
    if (member == members_.end()) {
      greet(line, message);
    } else if (message.has_heartbeat()) {
      follow(member->second, progress_in(message.heartbeat()));
    } else if (message.has_contribution()) {
      seats_[member->second].contribution = message.contribution();
      advance_exchange();
    } else if (message.has_leaving()) {
      seats_[member->second].has_left = true;
      advance_exchange();
    } else if (message.has_failure()) {
      fail(message.failure());
    } else {
      board().hang_up(line);
      lose(line, "it does not speak zrun's protocol");
    }
  }

  // A caller has one try.
  void greet(Line line, const ControlMessage& message) {
    const auto nonce = nonces_.extract(line);
    const proto::Hello& hello = message.hello();
    if (!nonce || !message.has_hello() || !is_joining()) {
      board().hang_up(line);
    } else if (hello.proof() != proof("member", nonce.mapped())) {
      refuse(line, "it belongs to another job, or has another ZRUN_JOB_SECRET");
    } else if (hello.protocol_version() != protocol_version || hello.ranks() != ranks() || hello.rank() < 1 ||
               hello.rank() >= ranks()) {
      const SystemError error(
          "{} differs from rank 0 in its version of zrun or its number of ranks; start all ranks alike",
          name_of(hello.rank(), hello.host()));
      refuse(line, error.what());
      fail(error);
    } else if (!seats_[hello.rank()].name.empty()) {
      // No failure: a rank that tries several addresses may get through more than once.
      refuse(line, fmt::format("{} has already joined", seats_[hello.rank()].name));
    } else {
      admit(line, hello);
    }
  }

  void refuse(Line line, const std::string& reason) {
    board().send(line, make_frame([&](ControlMessage& out) { out.set_refusal(reason); }));
  }

  void admit(Line line, const proto::Hello& hello) {
    members_[line] = hello.rank();
    seats_[hello.rank()].name = name_of(hello.rank(), hello.host());
    seats_[hello.rank()].host = hello.host();
    board().trust(line);
    board().send(line, make_frame([&](ControlMessage& out) {
                   out.mutable_welcome()->set_proof(proof("hub", hello.nonce()));
                   out.mutable_welcome()->set_host(host_name());
                 }));
    start_if_complete();
  }

  void start_if_complete() {
    if (std::ssize(members_) < ranks() - 1) return;
    board().stop_listening();
    // If rank 0's whole host is lost, only a rank on another can say so.
    const auto elsewhere =
        std::ranges::find_if(seats_, [&](const Seat& seat) { return seat.host != seats_[0].host; });
    const int deputy = elsewhere == seats_.end() ? 1 : static_cast<int>(elsewhere - seats_.begin());
    tell_peers(make_frame([&](ControlMessage& out) { out.mutable_all_joined()->set_deputy(deputy); }));
    finish_joining();
  }

  void go_on_joining(milliseconds uptime) override {
    start_if_complete();
    if (!is_joining() || uptime < plan().patience) return;
    fail({ExitStatus::try_again,
          fmt::format("{} did not join {} within {:g} s; check that all ranks started and can reach it (set "
                      "ZRUN_MASTER_ADDR and ZRUN_MASTER_PORT to choose the way), or raise ZRUN_JOIN_TIMEOUT",
                      whom_joining_awaits(), seats_[0].name, patience_seconds())});
  }

  std::string whom_joining_awaits() const override {
    constexpr size_t most_named = 16;
    std::vector<int> missing;
    for (int other = 1; other < ranks(); ++other) {
      if (seats_[other].name.empty()) missing.push_back(other);
    }
    const size_t count = missing.size();
    missing.resize(std::min(count, most_named));
    return fmt::format("{} {}{} of {}", count == 1 ? "rank" : "ranks", fmt::join(missing, ", "),
                       count > most_named ? fmt::format(" and {} more", count - most_named) : "", ranks());
  }

  void beat(const Progress& progress) override {
    follow(0, progress);
    tell_peers(heartbeat_frame(progress.step, {&seats_[0].last_call, 1}));
  }

  void follow(int caller, const Progress& progress) {
    seats_[caller].hear(progress);
    for (const Call& call : progress.calls) {
      const std::optional<CallLedger::Entry> other = ledger_.add(caller, call);
      if (!other) continue;
      const auto deed = [&](const CallLedger::Entry& entry) {
        return fmt::format("{} has come to {} {}", seats_[entry.rank].name, describe(entry.call),
                           describe_step(entry.call.step));
      };
      std::array<CallLedger::Entry, 2> both{*other, {caller, call}};
      if (caller < other->rank) std::swap(both[0], both[1]);
      fail(SystemError("the ranks disagree: {}, but {}; {}", deed(both[0]), deed(both[1]),
                       way_out_of_disagreement));
    }
  }

  // The silent rank is told too. A launcher wakes a stopped one to end it, and it must not blame the others.
  void look_for_silence() override {
    for (const auto& [line, member] : std::map(members_)) {
      if (board().silence(line) <= silence_limit()) continue;
      if (!seats_[member].has_left) {
        fail(is_isolated() ? seats_[0].loss("it hears no other host; check its network, and run again")
                           : seats_[member].loss(silent_for(silence_limit())));
      }
      members_.erase(line);
    }
  }

  // Several hosts that fall silent together are less likely at fault than this one.
  bool is_isolated() {
    std::set<std::string> silent_hosts;
    for (const auto& [line, member] : members_) {
      if (seats_[member].host == seats_[0].host) continue;
      if (board().silence(line) <= silence_limit() / 2) return false;
      silent_hosts.insert(seats_[member].host);
    }
    return silent_hosts.size() > 1;
  }

  void lose(Line line, const std::string& cause) override {
    nonces_.erase(line);
    const auto member = members_.extract(line);
    if (member && !seats_[member.mapped()].has_left) fail(seats_[member.mapped()].loss(cut_off(cause)));
  }

  void contribute(const std::string& message) override {
    seats_[0].contribution = message;
    advance_exchange();
  }

  void advance_exchange() {
    const auto has_contributed = [](const Seat& seat) { return seat.contribution.has_value(); };
    if (std::ranges::none_of(seats_, has_contributed)) return;
    if (const auto gone = std::ranges::find_if(seats_, &Seat::has_left); gone != seats_.end()) {
      fail(early_end_of(gone->name));
    } else if (std::ranges::all_of(seats_, has_contributed)) {
      std::vector<std::string> messages;
      messages.reserve(seats_.size());
      for (Seat& seat : seats_) messages.push_back(std::exchange(seat.contribution, {}).value_or(""));
      tell_peers(make_frame([&](ControlMessage& out) {
        for (const std::string& message : messages) out.mutable_contributions()->add_by_rank(message);
      }));
      finish_exchange(std::move(messages));
    }
  }

  void tell_peers(const Frame& frame) override {
    for (const auto& member : members_) board().send(member.first, frame);
  }

  bool has_peers() const override { return !members_.empty(); }

  std::vector<Seat> seats_;
  CallLedger ledger_;
  std::map<Line, int> members_;         // Their ranks.
  std::map<Line, std::string> nonces_;  // Of callers that have yet to answer.
};

}  // namespace

std::unique_ptr<Node> make_hub(const Rendezvous& rendezvous, const ControlHooks& hooks,
                               const MakeSwitchboard& make_board) {
  return std::make_unique<Hub>(rendezvous, hooks, make_board);
}

}  // namespace zrun::control
