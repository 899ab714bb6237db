#include <atomic>
#include <latch>
#include <thread>

#include "hub_upload/net/connection_pool.h"
#include "hub_upload/net/straggler_detector.h"
#include "hub_upload/net/url.h"
#include "test/support/checks.h"

namespace zrun::hub {
namespace {

// When a request that moves at `rate_at(time)` is replaced, if it is before it ends.
std::optional<double> replaced_at_s(int64_t size, double typical,
                                    const std::function<double(double)>& rate_at) {
  constexpr double tick_s = 0.05;
  StragglerDetector straggler_detector(size, 0);
  double moved = 0;
  for (int tick = 1; moved < static_cast<double>(size); ++tick) {
    const double time_s = tick * tick_s;
    moved += rate_at(time_s) * tick_s;
    straggler_detector.observe(std::min(static_cast<int64_t>(moved), size), time_s);
    if (straggler_detector.should_be_replaced(typical, 0)) return time_s;
  }
  return std::nullopt;
}

double mean_connections(const std::function<double(int)>& rate_with) {
  constexpr int periods = 200;
  ConnectionTuner tuner(16);
  double sum = 0;
  for (int period = 0; period < periods; ++period) {
    tuner.observe(rate_with(tuner.connections()));
    sum += tuner.connections();
  }
  return sum / periods;
}

TEST_CASE("a connection is replaced only where that saves time", "[net]") {
  const auto steady = [](double rate) { return [rate](double /*time_s*/) { return rate; }; };
  CHECK(replaced_at_s(16'000'000, 12e6, steady(1.2e6)).value_or(99) < 1.5);
  CHECK_FALSE(replaced_at_s(16'000'000, 12e6, steady(5e6)));
  CHECK_FALSE(replaced_at_s(16'000'000, 0, steady(1e5)));
  // A pause of seconds does not undo minutes.
  CHECK_FALSE(replaced_at_s(4'000'000'000, 12e6,
                            [](double time_s) { return time_s > 100 && time_s < 120 ? 0 : 12e6; }));
  CHECK(typical_rate({9, 1, 1, 9}) == 1);
}

TEST_CASE("the pool settles on the connections that the link needs", "[net]") {
  CHECK(mean_connections([](int count) { return 12e6 * count; }) > 15);
  CHECK(mean_connections([](int /*count*/) { return 5e6; }) < 5);
  const double capped = mean_connections([](int count) { return std::min(12e6 * count, 90e6); });
  CHECK((capped >= 8 && capped < 12));

  ConnectionTuner tuner(16);
  for (int refusals = 0; refusals < 5; ++refusals) tuner.back_off();
  CHECK(tuner.connections() == 4);
  for (int period = 0; period < 6; ++period) tuner.observe(12e6 * tuner.connections());
  CHECK(tuner.connections() == 16);
}

TEST_CASE("a semaphore never exceeds its permits or its weight", "[net]") {
  Semaphore semaphore(3, 10);
  std::atomic<int> holders = 0;
  std::atomic<int> held_weight = 0;
  std::atomic<int> breaches = 0;
  parallel_for(400, 8, {}, [&](size_t index, const Stop& stop) {
    const int weight = static_cast<int>(index * 7 % 11);
    const Semaphore::Permit permit = semaphore.acquire(stop, weight, static_cast<int64_t>(index % 3));
    const bool too_many = ++holders > 3;
    const bool too_heavy = (held_weight += weight) > 10;
    if (too_many || too_heavy) ++breaches;
    std::this_thread::yield();
    --holders;
    held_weight -= weight;
  });
  CHECK(breaches == 0);
  CHECK(semaphore.load().holders == 0);
}

TEST_CASE("the first failure of a task ends the waits of the others", "[net]") {
  Semaphore closed(0);
  CHECK_THROWS_WITH(TaskGroup::run({},
                                   [&](TaskGroup& group) {
                                     group.start([&] { sleep_for(1e6, group.stop()); });
                                     group.start([] { throw SystemError("first"); });
                                     closed.acquire(group.stop());
                                   }),
                    "first");
}

TEST_CASE("parallel_for visits each index once, and gives each thread its own number", "[net]") {
  const size_t threads = GENERATE(0, 1, 4, 200);
  std::vector<std::atomic<int>> visits(100);
  std::vector<std::atomic<int>> users(std::max<size_t>(threads, 1));
  std::atomic<bool> was_shared = false;
  parallel_for(visits.size(), threads, [&](size_t index, size_t thread) {
    if (++users.at(thread) > 1) was_shared = true;
    ++visits[index];
    std::this_thread::yield();
    --users[thread];
  });
  CHECK(std::ranges::all_of(visits, [](const std::atomic<int>& count) { return count == 1; }));
  CHECK_FALSE(was_shared);
}

TEST_CASE("parallel_for throws the error of the lowest index, even if it comes last", "[net]") {
  std::latch later_index_failed(1);
  const auto body = [&](size_t index, size_t /*thread*/) {
    if (index == 0) later_index_failed.wait();
    if (index == 1) later_index_failed.count_down();
    throw SystemError("index {}", index);
  };
  CHECK_THROWS_WITH(parallel_for(100, 2, body), "index 0");
}

TEST_CASE("a stoppable parallel_for throws the error that stopped the other calls", "[net]") {
  const auto body = [](size_t index, const Stop& stop) {
    if (index == 2) throw SystemError("the cause");
    sleep_for(1e6, stop);
  };
  CHECK_THROWS_WITH(parallel_for(100, 3, {}, body), "the cause");
  const std::stop_source stopped;
  stopped.request_stop();
  CHECK_THROWS_AS(parallel_for(100, 3, stopped.get_token(), body), Cancelled);
}

TEST_CASE("an origin is a scheme, a host and a port", "[net]") {
  CHECK(origin_of("HTTPS://Hub.Example/a?b") == "https://hub.example:443");
  CHECK(origin_of("https://hub.example@other.example/") == "https://other.example:443");
  CHECK(origin_of("http://hub.example:443") != origin_of("https://hub.example"));
  CHECK_FALSE(origin_of("file:///a"));
  CHECK_FALSE(origin_of("hub.example"));
  CHECK(resolve_url("https://hub.example/a/b?c", "/d%2F?e") == "https://hub.example/d%2F?e");
  CHECK_FALSE(resolve_url("https://hub.example/", "ftp://hub.example/"));
  CHECK(host_of("https://user:secret@hub.example:8/a?signature") == "hub.example:8");
  CHECK(percent_encode("refs/pr/3 é") == "refs%2Fpr%2F3%20%C3%A9");
}

}  // namespace
}  // namespace zrun::hub
