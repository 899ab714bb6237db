#include <future>

#include "compute/cpu/cpu_device.h"
#include "compute/cpu/workers.h"
#include "test/support/checks.h"

namespace zrun::test {
namespace {

TEST_CASE("a stream runs later than it is asked, and after the event that it waits for", "[streams]") {
  const auto device = make_cpu_device(1);
  std::promise<void> gate;
  std::vector<int> order;
  const auto first = device->make_stream(StreamRole::compute);
  const auto second = device->make_stream(StreamRole::communication);
  const auto event = device->make_event();
  first->call([&] { gate.get_future().wait(); });
  first->call([&] { order.push_back(1); });
  first->record(*event);
  second->wait(*event);
  second->call([&] { order.push_back(2); });
  second->record(*event);  // Must not turn the earlier wait into a wait for itself.
  gate.set_value();
  second->synchronize();
  CHECK(order == std::vector{1, 2});
}

TEST_CASE("a failure stops its stream and the streams that wait for it", "[streams]") {
  const auto device = make_cpu_device(1);
  bool ran = false;
  const auto first = device->make_stream(StreamRole::compute);
  const auto second = device->make_stream(StreamRole::communication);
  const auto event = device->make_event();
  first->call([] { throw SystemError("the cause"); });
  first->record(*event);
  second->wait(*event);
  for (int task = 0; task < 10000; ++task) second->call([&] { ran = true; });
  CHECK_THROWS_WITH(second->synchronize(), "the cause");
  CHECK_THROWS_WITH(first->synchronize(), "the cause");
  CHECK(!ran);
}

TEST_CASE("workers run every task once, and pass on a failure", "[streams]") {
  cpu::Workers workers(4, false);
  for (int64_t count = 0; count < 200; ++count) {
    std::vector<int> runs(count);
    workers.for_each(count, [&](int64_t index) { ++runs[index]; });
    REQUIRE(runs == std::vector(count, 1));
  }
  const auto fail_at_five = [](int64_t index) { expect(index != 5, "no five"); };
  CHECK_THROWS_WITH(workers.for_each(9, fail_at_five), ContainsSubstring("no five"));
  CHECK_NOTHROW(workers.for_each(5, fail_at_five));
}

}  // namespace
}  // namespace zrun::test
