#include "comm/control_plane.h"

#include <arpa/inet.h>
#include <poll.h>

#include <atomic>
#include <fstream>
#include <thread>

#include "comm/call_ledger.h"
#include "comm/communicator.h"
#include "comm/frame_server.h"
#include "comm/launcher.h"
#include "core/descriptor.h"
#include "core/host_name.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;
using Planes = std::vector<std::unique_ptr<JobControl>>;
using Texts = std::vector<std::string>;

sockaddr_in loopback(uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

Descriptor connect_to(uint16_t port) {
  Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
  const sockaddr_in address = loopback(port);
  expect(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
         "a listener");
  return socket;
}

void send_text(const Descriptor& socket, std::string_view text) {
  ::send(socket.get(), text.data(), text.size(), MSG_NOSIGNAL);
}

// Empty once the other side has closed.
std::string receive_text(const Descriptor& socket) {
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(0, ::recv(socket.get(), text.data(), text.size(), 0)));
  return text;
}

// Some other program, which holds a port and says nothing.
struct Listener {
  Listener() {
    sockaddr_in address = loopback(0);
    socklen_t size = sizeof(address);
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    expect(::bind(socket.get(), generic, size) == 0 && ::listen(socket.get(), 8) == 0 &&
               ::getsockname(socket.get(), generic, &size) == 0,
           "a free port");
    port = ntohs(address.sin_port);
  }

  Descriptor socket{::socket(AF_INET, SOCK_STREAM, 0)};
  uint16_t port = 0;
};

// The network between one rank and rank 0.
class Proxy {
 public:
  explicit Proxy(uint16_t coordinator_port)
      : thread_([this, coordinator_port] { carry(coordinator_port); }) {}
  ~Proxy() { cut(); }

  uint16_t port() const { return listener_.port; }
  void freeze() { frozen_ = true; }

  // Returns all that it has carried.
  std::string cut() {
    cut_ = true;
    if (thread_.joinable()) thread_.join();
    return carried_;
  }

 private:
  void carry(uint16_t coordinator_port) {
    const std::array ends{Descriptor(::accept(listener_.socket.get(), nullptr, nullptr)),
                          connect_to(coordinator_port)};
    while (!cut_) {
      for (const int from : {0, 1}) {
        pollfd readable{.fd = frozen_ ? -1 : ends[from].get(), .events = POLLIN};
        if (::poll(&readable, 1, 2) <= 0) continue;
        const std::string text = receive_text(ends[from]);
        if (text.empty()) return;
        carried_ += text;
        send_text(ends[1 - from], text);
      }
    }
  }

  Listener listener_;
  std::atomic<bool> frozen_ = false;
  std::atomic<bool> cut_ = false;
  std::string carried_;
  std::thread thread_;
};

// Rank 0 starts at once, and the others when they are told to.
class Launch {
 public:
  explicit Launch(int ranks, std::chrono::milliseconds join_timeout = 20s, std::vector<uint16_t> ports = {0})
      : plan_{0, ranks, {"127.0.0.1"}, std::move(ports), true, "the job's token", join_timeout} {
    const auto listening = std::make_shared<std::promise<uint16_t>>();
    start(plan_, {.on_listening = [listening](uint16_t port) { listening->set_value(port); }});
    plan_.ports = {listening->get_future().get()};
  }

  uint16_t port() const { return plan_.ports.front(); }

  Rendezvous plan(int rank, std::vector<uint16_t> ports = {}) const {
    Rendezvous plan = plan_;
    plan.rank = rank;
    if (!ports.empty()) plan.ports = std::move(ports);
    return plan;
  }

  void start(const Rendezvous& plan, const ControlHooks& hooks = {}) {
    joining_.push_back(std::async(std::launch::async, [=] { return join_control_plane(plan, hooks); }));
  }

  std::unique_ptr<JobControl> await(int rank) { return joining_.at(rank).get(); }

  // Starts those that are still missing.
  Planes finish(std::chrono::milliseconds peer_timeout = 60s) {
    while (std::ssize(joining_) < plan_.ranks) start(plan(static_cast<int>(joining_.size())));
    Planes planes;
    for (auto& future : joining_) planes.push_back(future.get());
    for (const auto& plane : planes) plane->set_timeouts({peer_timeout});
    return planes;
  }

 private:
  Rendezvous plan_;
  std::vector<std::future<std::unique_ptr<JobControl>>> joining_;
};

std::future<Texts> start_exchange(JobControl& plane, const std::string& message = "") {
  return std::async(std::launch::async, [&plane, message] { return plane.exchange(message); });
}

bool all_can_exchange(const Planes& planes) {
  Texts sent;
  std::vector<std::future<Texts>> results;
  for (const auto& plane : planes) {
    sent.emplace_back(plane->rank() * 5000, static_cast<char>(plane->rank() - 2));
    results.push_back(start_exchange(*plane, sent.back()));
  }
  return std::ranges::all_of(results, [&](auto& result) { return result.get() == sent; });
}

// Without a call that would wait for the other ranks.
template <class Watcher>
Error failure_noticed_by(const Watcher& plane) {
  for (int i = 0; i < 2000 && !plane.failure(); ++i) std::this_thread::sleep_for(5ms);
  try {
    if (const std::exception_ptr failure = plane.failure()) std::rethrow_exception(failure);
  } catch (const Error& error) {
    return error;
  }
  return {ExitStatus::done, "(none)"};
}

std::string name_of(int rank) { return fmt::format("rank {} on {}", rank, host_name()); }

TEST_CASE("ranks exchange messages and leave without a failure", "[control]") {
  Planes planes = Launch(GENERATE(1, 2, 5)).finish();
  for (int round = 0; round < 20; ++round) REQUIRE(all_can_exchange(planes));
  planes.front().reset();
  for (const auto& plane : std::span(planes).subspan(1)) CHECK(!plane->failure());
}

TEST_CASE("an exchange waits for a slow rank beyond the limit of silence", "[control]") {
  const Planes planes = Launch(2).finish(2s);
  std::future<Texts> early = start_exchange(*planes[1], "early");
  std::this_thread::sleep_for(2200ms);
  CHECK(planes[0]->exchange("late") == Texts{"late", "early"});
  CHECK(early.get() == Texts{"late", "early"});
}

TEST_CASE("an abort reaches every rank, with its origin and exit status", "[control]") {
  const int culprit = GENERATE(0, 2);
  const Planes planes = Launch(3).finish();
  std::future<Texts> waiting = start_exchange(*planes[1]);
  planes[culprit]->abort(static_cast<int>(ExitStatus::try_again));
  CHECK_THROWS_WITH(waiting.get(), ContainsSubstring(name_of(culprit) + " has failed"));
  for (const auto& plane : planes) CHECK(failure_noticed_by(*plane).status() == ExitStatus::try_again);
}

TEST_CASE("a rank that is cut off or frozen is named by all", "[control]") {
  const bool frozen = GENERATE(false, true);
  Launch launch(3);
  Proxy proxy(launch.port());
  launch.start(launch.plan(1, {proxy.port()}));
  const Planes planes = launch.finish(frozen ? 2s : 60s);
  if (frozen) {
    proxy.freeze();
  } else {
    CHECK_THAT(proxy.cut(), ContainsSubstring(host_name()) && !ContainsSubstring(launch.plan(0).token));
  }
  for (const auto& plane : planes) {
    const std::string message = failure_noticed_by(*plane).what();
    CHECK_THAT(message, ContainsSubstring("lost " + name_of(plane->rank() == 1 ? 0 : 1)));
    CHECK((message.find("silent for 1.4 s") != std::string::npos) == frozen);
    CHECK_THROWS_WITH(plane->exchange(""), message);
    CHECK(failure_noticed_by(*plane).status() == ExitStatus::try_again);
  }
}

// Rank 0 sends a heartbeat and a failure, and then reports and exits without returning to its frame server.
TEST_CASE("frames leave while their sender is busy, and one that must wait for room arrives whole",
          "[control]") {
  struct Sender final : FrameServer::Handler {
    void on_accepted(ConnectionId id) override {
      server->trust(id);
      for (const std::string& frame : frames) server->send(id, std::make_shared<const std::string>(frame));
      was_released = released.get_future().wait_for(20s) == std::future_status::ready;
    }
    void on_frame(ConnectionId /*id*/, const std::string& /*frame*/) override {}
    void on_ended(ConnectionId /*id*/, const std::string& /*cause*/) override {}
    void on_tick(std::chrono::milliseconds /*uptime*/) override {}

    Texts frames{"heartbeat", "failure", std::string(16 * mebi, 'a') + "z", ""};
    std::promise<void> released;
    std::atomic<bool> was_released = false;
    std::unique_ptr<FrameServer> server = make_frame_server(*this);
  } sender;
  const Descriptor socket = connect_to(sender.server->listen(true, std::array<uint16_t, 1>{}));
  sender.server->start();

  FrameReader reader;
  reader.trust();
  for (const std::string& sent : sender.frames) {
    std::optional<std::string> frame = reader.next();
    for (; !frame; frame = reader.next()) reader.append(receive_text(socket));
    CHECK(bool{frame == sent});
    if (sent == "failure") sender.released.set_value();
  }
  CHECK(sender.was_released);
}

TEST_CASE("a lost rank is named with its step and last collective", "[control]") {
  Launch launch(2);
  Proxy proxy(launch.port());
  launch.start(launch.plan(1, {proxy.port()}));
  const Planes planes = launch.finish();
  for (const auto& plane : planes) {
    plane->record({Call::Kind::all_reduce, 8});
    plane->begin_step(40 + plane->rank());
    plane->record({Call::Kind::all_gather, 64});
  }
  REQUIRE(all_can_exchange(planes));
  proxy.cut();
  for (const int lost : {0, 1}) {
    CHECK_THAT(failure_noticed_by(*planes[1 - lost]).what(),
               ContainsSubstring(fmt::format("lost {} in step {} (last collective: an all-gather of 64 bytes",
                                             name_of(lost), 40 + lost)));
  }
}

TEST_CASE("calls that differ are named with both ranks, however far one has run ahead", "[control]") {
  const Call usual{Call::Kind::all_to_all, 64, 3};
  const Call odd = GENERATE(Call{Call::Kind::all_gather, 64, 3}, Call{Call::Kind::all_to_all, 32, 3},
                            Call{Call::Kind::all_to_all, 64, 2}, Call{Call::Kind::end});
  const Planes planes = Launch(3).finish();
  for (int64_t bytes = 0; bytes < 1000; ++bytes) {
    for (const auto& plane : planes) plane->record({Call::Kind::all_reduce, bytes});
  }
  for (int i = 0; i < 5; ++i) planes[2]->record(usual);
  REQUIRE(all_can_exchange(planes));
  planes[1]->record(odd);
  for (const auto& plane : planes) {
    CHECK_THAT(failure_noticed_by(*plane).what(),
               ContainsSubstring(name_of(1) + " has reached " + describe(odd)) &&
                   ContainsSubstring(name_of(2) + " has reached " + describe(usual)));
  }
}

TEST_CASE("a wrong sum does not pass the next exchange, and one rank reports it", "[control]") {
  const bool has_plane = GENERATE(true, false);
  const Listener taken;
  std::atomic<int> reports = 0;
  std::atomic<int> warnings = 0;
  const WatchOptions options{[&](const Message&) { ++warnings; }, [&](const Error&) { ++reports; }};
  const Texts errors = on_ranks(2, [&](Communicator& threads) -> std::string {
    const auto latch = std::make_shared<FailureLatch>(threads.rank(), options);
    const auto job =
        watch_job({&threads, [](Communicator*) {}}, latch, {.ports = {has_plane ? uint16_t{0} : taken.port}});
    // A back end may complete such calls without noticing that they differ.
    job->record(job->rank() == 0 ? Call{Call::Kind::all_reduce, 16} : Call{Call::Kind::reduce_scatter, 8});
    try {
      job->exchange("");
    } catch (const Error&) {
      threads.abort(1);  // Threads, unlike MPI's ranks, do not look for the job's failure while they wait.
      return failure_noticed_by(*latch).what();
    }
    return "(none)";
  });
  for (const std::string& error : errors) {
    CHECK_THAT(error,
               ContainsSubstring(has_plane ? "a reduce-scatter of 8 bytes" : "ranks 0 and 1 have called"));
  }
  CHECK(reports == 1);
  CHECK(warnings == (has_plane ? 0 : 1));
}

TEST_CASE("a rank that leaves is missed only by an exchange", "[control]") {
  const int leaver = GENERATE(0, 1);
  Planes planes = Launch(2).finish();
  planes[leaver].reset();
  std::this_thread::sleep_for(50ms);
  CHECK(!planes[1 - leaver]->failure());
  CHECK_THROWS_WITH(planes[1 - leaver]->exchange(""), ContainsSubstring(name_of(leaver) + " has ended"));
}

TEST_CASE("a rank outlasts rank 0, which may have an error to print", "[control]") {
  Planes planes = Launch(2).finish();
  const std::future<void> left = std::async(std::launch::async, [&] { planes[1].reset(); });
  CHECK(left.wait_for(200ms) == std::future_status::timeout);
  planes[0].reset();
  CHECK(left.wait_for(3s) == std::future_status::ready);
}

TEST_CASE("joining ends at its deadline and names who is missing", "[control]") {
  const Listener silent;
  Launch launch(4, 1s);
  launch.start(launch.plan(2));
  launch.start(launch.plan(3, {silent.port}));
  const auto names_the_missing = ContainsSubstring("ranks 1, 3 of 4 did not join " + name_of(0));
  CHECK_THROWS_WITH(launch.await(0), names_the_missing);
  CHECK_THROWS_WITH(launch.await(1), names_the_missing);
  CHECK_THROWS_WITH(launch.await(2), ContainsSubstring(name_of(3) + " did not find rank 0") &&
                                         ContainsSubstring(fmt::format("port {}: no answer", silent.port)));
}

TEST_CASE("strangers and the ranks of another job do not disturb a job", "[control]") {
  Launch launch(2);
  const Descriptor silent = connect_to(launch.port());
  connect_to(launch.port());
  // A size beyond any limit, one beyond the handshake limit, no message, and a message that only a rank may
  // send.
  for (const std::string& text : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string("\0\0\1\0", 4),
                                  std::string("\2\0\0\0\xff\xff", 6), std::string("\2\0\0\0\x2a\0", 6)}) {
    const Descriptor stranger = connect_to(launch.port());
    CHECK(!receive_text(stranger).empty());
    send_text(stranger, text);
    CHECK(receive_text(stranger).empty());
  }
  Rendezvous other_job = launch.plan(1);
  other_job.token = "another token";
  other_job.join_timeout = 500ms;
  CHECK_THROWS_WITH(join_control_plane(other_job), ContainsSubstring("belongs to another job"));
  CHECK(all_can_exchange(launch.finish()));
}

TEST_CASE("ranks find their own job among several ports", "[control]") {
  const Listener taken;
  Launch neighbour(2);
  Rendezvous plan = neighbour.plan(0, {taken.port, neighbour.port()});
  plan.token = "another token";
  CHECK_THROWS_WITH(join_control_plane(plan), ContainsSubstring("cannot listen"));

  plan.ports.push_back(0);
  std::future<std::unique_ptr<JobControl>> member;
  Planes planes;
  planes.push_back(
      join_control_plane(plan, {.on_listening = [&](uint16_t port) {
                           Rendezvous own = plan;
                           own.rank = 1;
                           own.ports.back() = port;
                           own.addresses = {"127.0.0.1", "127.0.0.1"};  // Two ways that both lead to rank 0.
                           member = std::async(std::launch::async, [own] { return join_control_plane(own); });
                         }}));
  planes.push_back(member.get());
  CHECK(all_can_exchange(planes));
  CHECK(all_can_exchange(neighbour.finish()));
}

TEST_CASE("a rank that was started differently ends the job", "[control]") {
  Launch launch(2);
  const Proxy proxy(launch.port());  // Its port stays taken while the rank keeps trying.
  Rendezvous plan = launch.plan(1, {proxy.port()});
  plan.ranks = 3;
  plan.join_timeout = 500ms;
  launch.start(plan);
  CHECK_THROWS_WITH(launch.await(0), ContainsSubstring(name_of(1) + " differs from rank 0"));
  CHECK_THROWS_WITH(launch.await(1), ContainsSubstring("differs from rank 0"));
}

TEST_CASE("a job on one host listens on loopback alone", "[control]") {
  Launch launch(2);
  std::string sockets;
  std::getline(std::ifstream("/proc/self/net/tcp"), sockets, '\0');
  CHECK_THAT(sockets, ContainsSubstring(fmt::format("0100007F:{:04X} 00000000:0000 0A", launch.port())));
  CHECK_THAT(refusal_of([&] { require_cpu_collectives(*launch.finish().front()); }),
             ContainsSubstring("cannot reach each other over MPI"));
}

TEST_CASE("a control plane starts through another communicator, and aborts it too", "[control]") {
  const auto results = on_ranks(3, [](Communicator& job) {
    const auto plane =
        watch_job({&job, [](Communicator*) {}}, std::make_shared<FailureLatch>(job.rank(), WatchOptions{}));
    const Texts messages = plane->exchange(std::to_string(job.rank()));
    const std::string refusal = refusal_of([&] { require_cpu_collectives(*plane); });
    job.exchange("");
    if (job.rank() == 1) plane->abort(1);
    return Texts{messages.back(), refusal, failure_noticed_by(*plane).what(), failure_noticed_by(job).what()};
  });
  for (const Texts& result : results) {
    CHECK(result[0] == "2");
    CHECK(result[1] == "(accepted)");
    CHECK_THAT(result[2], ContainsSubstring(name_of(1)));
    CHECK(result[3] == "another rank failed");
  }
}

}  // namespace
}  // namespace zrun::test
