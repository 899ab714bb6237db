// Rank 0 and two other ranks, connected in memory. The input is a script that delivers their frames, injects
// bytes, cuts connections, calls collectives and advances time. So it reaches the parser of control messages
// both as an unauthenticated peer and as a rank that holds the secret.

#include <fuzzer/FuzzedDataProvider.h>

#include <deque>

#include "comm/control_node.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

constexpr int ranks = 3;

// Ends 2n and 2n + 1 form one connection, and an end's index is its ConnectionId.
struct End {
  FrameServer::Handler* handler = nullptr;  // Null for a stranger's, and once it has ended.
  FrameReader inbox;
  milliseconds last_heard{};
};

class Network {
 public:
  milliseconds now() const { return now_; }
  ConnectionId connections() const { return std::ssize(ends_); }
  End& end(ConnectionId id) { return ends_[id]; }
  void add(FrameServer::Handler& handler) { handlers_.push_back(&handler); }
  void later(std::function<void()> work) { events_.push_back(std::move(work)); }

  ConnectionId connect(FrameServer::Handler* caller) {
    const ConnectionId id = connections();
    ends_.push_back({caller, {}, now_});
    ends_.push_back({handlers_.front(), {}, now_});
    later([this, id] {
      if (FrameServer::Handler* coordinator = end(id + 1).handler) coordinator->on_accepted(id + 1);
    });
    return id;
  }

  void deliver(ConnectionId id, const std::string& bytes) {
    End& to = end(id);
    to.last_heard = now_;
    to.inbox.append(bytes);
    while (to.handler != nullptr) {
      const std::optional<std::string> frame = to.inbox.next();
      if (!frame) break;
      to.handler->on_frame(id, *frame);
    }
    if (to.inbox.is_refused()) cut(id);
  }

  void cut(ConnectionId id) {
    if (FrameServer::Handler* handler = std::exchange(end(id).handler, nullptr)) handler->on_ended(id, "cut");
  }

  void tick(milliseconds passed) {
    now_ += passed;
    for (FrameServer::Handler* handler : handlers_) handler->on_tick(now_);
  }

  void run(int most_events) {
    for (; most_events > 0 && !events_.empty(); --most_events) {
      const std::function<void()> event = std::move(events_.front());
      events_.pop_front();
      event();
    }
  }

 private:
  std::vector<FrameServer::Handler*> handlers_;
  std::deque<End> ends_;
  std::deque<std::function<void()>> events_;
  milliseconds now_{};
};

std::string framed(const std::string& frame) {
  const auto size = static_cast<FrameSize>(frame.size());
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + frame;
}

class MemoryFrameServer final : public FrameServer {
 public:
  MemoryFrameServer(Network& network, Handler& handler) : network_(network), handler_(handler) {
    network.add(handler);
  }

  uint16_t listen(bool /*loopback_only*/, std::span<const uint16_t> ports) override { return ports.front(); }
  void stop_listening() override {}
  ConnectionId connect(const std::string& /*host*/, uint16_t /*port*/) override {
    return network_.connect(&handler_);
  }
  void trust(ConnectionId id) override { network_.end(id).inbox.trust(); }
  milliseconds silence(ConnectionId id) const override {
    return network_.now() - network_.end(id).last_heard;
  }

  void send(ConnectionId id, const std::shared_ptr<const std::string>& frame) override {
    network_.later([this, id, frame] { network_.deliver(id ^ 1, framed(*frame)); });
  }

  void close(ConnectionId id) override {
    network_.end(id).handler = nullptr;
    network_.later([this, id] { network_.cut(id ^ 1); });
  }

  void post(std::function<void()> work) override { network_.later(std::move(work)); }
  void start() override {}
  void stop() override {}

 private:
  Network& network_;
  Handler& handler_;
};

enum class Action { run, tick, call, stranger, bytes, frame, cut, count };

void play(FuzzedDataProvider& script, Network& network, std::span<std::unique_ptr<control::Node>> nodes) {
  const auto id = script.ConsumeIntegralInRange<ConnectionId>(0, network.connections() - 1);
  switch (static_cast<Action>(script.ConsumeIntegralInRange(0, static_cast<int>(Action::count) - 1))) {
    case Action::run: return network.run(script.ConsumeIntegral<uint8_t>());
    case Action::tick: return network.tick(script.ConsumeIntegral<uint8_t>() * 50ms);
    case Action::call:
      return nodes[id % ranks]->record({Call::Kind::all_reduce, script.ConsumeIntegralInRange(0, 1)});
    case Action::stranger: network.connect(nullptr); return;
    case Action::bytes: return network.deliver(id, script.ConsumeRandomLengthString());
    case Action::frame: return network.deliver(id, framed(script.ConsumeRandomLengthString()));
    default: return network.cut(id);
  }
}

}  // namespace
}  // namespace zrun

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace zrun;
  FuzzedDataProvider script(data, size);
  Network network;
  std::array<std::unique_ptr<control::Node>, ranks> nodes;
  std::array<int, ranks> failures{};
  for (int rank = 0; rank < ranks; ++rank) {
    const auto on_failure = [&failures, rank](const JobFailure& failure) {
      const int status = static_cast<int>(failure.status());
      expect(++failures[rank] == 1 && status > 0 && status < 256, "one failure, with a failure's status");
    };
    nodes[rank] = (rank == 0 ? control::make_coordinator : control::make_member)(
        {rank, ranks, {"hub"}, {1}, true, "secret", 30s}, {.on_failure = on_failure},
        [&](FrameServer::Handler& handler) { return std::make_unique<MemoryFrameServer>(network, handler); });
  }
  network.tick(0ms);
  network.run(script.ConsumeIntegral<uint8_t>());
  while (script.remaining_bytes() > 0) play(script, network, nodes);
  // Or each would wait to hear the others leave.
  for (ConnectionId id = 0; id < network.connections(); ++id) network.cut(id);
  return 0;
}
