// The engine on several hosts, and in shared memory, with ranks as threads.

#include <random>

#include <catch2/generators/catch_generators_range.hpp>

#include "comm/shared_memory.h"
#include "sharding/engine.h"
#include "sharding/traffic.h"
#include "test/support/checks.h"
#include "test/support/ranks.h"
#include "test/support/uneven_device.h"

namespace zrun::test {
namespace {

// Counts the bytes that leave the rank's host, and the rank's sends and receives.
class NetworkMeter final : public Communicator {
 public:
  NetworkMeter(Communicator& inner, Hosts hosts) : inner_(inner), hosts_(std::move(hosts)) {}
  int rank() const override { return inner_.rank(); }
  int ranks() const override { return inner_.ranks(); }
  std::vector<std::string> exchange(const std::string& message) override { return inner_.exchange(message); }
  void abort(int exit_status) override { inner_.abort(exit_status); }
  void all_reduce(Stream& stream, const Tensor& values) override { inner_.all_reduce(stream, values); }
  void reduce_scatter(Stream& stream, const Tensor& whole, const Tensor& shard) override {
    inner_.reduce_scatter(stream, whole, shard);
  }
  void all_gather(Stream& stream, const Tensor& shard, const Tensor& whole) override {
    inner_.all_gather(stream, shard, whole);
  }
  void transfer(Stream& stream, Transfer pieces) override {
    for (const auto& [peer, vector] : pieces.sends) {
      if (hosts_.host_of(peer) != hosts_.host_of(rank())) network_bytes += vector.bytes();
    }
    calls += std::ssize(pieces.sends) + std::ssize(pieces.receives);
    inner_.transfer(stream, std::move(pieces));
  }

  int64_t network_bytes = 0;
  int64_t calls = 0;

 private:
  Communicator& inner_;
  Hosts hosts_;
};

ModelLayout layout_with(const std::vector<int64_t>& sizes) {
  ModelLayout layout;
  for (const int64_t size : sizes) {
    layout.add_parameter(fmt::format("trained{}", layout.add_unit(UnitKind::layer)), {size});
    layout.add_parameter(fmt::format("frozen{}", layout.unit_count()), {size / 2 + 1}, {.storage = {true}});
  }
  return layout;
}

std::vector<int> forward_and_backward(const ModelLayout& layout) {
  std::vector<int> order(2 * layout.units().size());
  for (int unit = 0; unit < layout.unit_count(); ++unit) order[unit] = order[order.size() - 1 - unit] = unit;
  return order;
}

// Each gradient is noise of its micro-batch plus the borrowed weights, so a stale gather changes the result.
void compute_noisy_gradients(Round& round, const ModelLayout& layout) {
  for (int unit = 0; unit < layout.unit_count(); ++unit) round.borrow(unit);
  for (int unit = layout.unit_count(); unit-- > 0;) {
    const UnitWeights weights = round.borrow(unit);
    const Tensor gradient = layout.view(round.open_gradient(unit).values, {false, unit});
    if (const std::optional<int64_t> number = round.micro_batch()) {
      const Tensor frozen = layout.view(weights[1], {true, unit});
      const Tensor start = gradient.slice({0, frozen.elements()});
      round.stream().run(op::RandomNormal{gradient, 1, mix64((*number * 100) + unit)});
      round.stream().run(op::Scale{layout.view(weights[0], {false, unit}), gradient, 1, gradient});
      round.stream().run(op::Scale{frozen, start, 1, start});
    }
    round.submit_gradient(unit);
  }
}

struct Outcome {
  std::vector<double> norms;
  std::vector<float> weights;
  int64_t network_bytes = 0;  // Of the last step.
  int64_t calls = 0;
};

Outcome train_on_noise(const ModelLayout& layout, const EngineOptions& options, StreamRole slow_stream,
                       Communicator& ranks) {
  const Sharding sharding{&layout, options, ranks.rank(), ranks.ranks()};
  NetworkMeter meter(ranks, sharding.hosts());
  Arena counting;
  const Engine::Buffers counted(counting, sharding);
  const int64_t shared_bytes = counting.taken().total_shared_bytes();
  // Only some ranks lag, so that the others would run ahead through memory that they share.
  UnevenDevice device(1, ranks.rank() % 2 == 0 ? slow_stream : StreamRole::to_host);
  Arena arena(device, counting.taken(), shared_bytes > 0 ? share_memory(ranks, shared_bytes) : nullptr);
  Engine engine(device, meter, layout, options, arena);
  for (const auto& slices : {engine.held_slices(), engine.frozen_slices()}) {
    for (const StateSlice& slice : slices) {
      engine.stream().run(op::RandomNormal{slice.weights, 1, mix64(slice.parameter), slice.elements.begin});
    }
  }
  engine.publish_weights();

  Outcome outcome;
  const std::vector<int> order = forward_and_backward(layout);
  for (uint64_t step = 1; step <= 2; ++step) {
    meter.network_bytes = meter.calls = 0;
    const Pass pass{options.micro_batches, order,
                    [&](Round& round) { compute_noisy_gradients(round, layout); }, step};
    outcome.norms.push_back(engine.accumulate_gradients(pass).gradient_norm);
    engine.apply(AdamWSettings().by_parameter(layout, 0.1), 1);
  }
  outcome.network_bytes = meter.network_bytes;
  outcome.calls = meter.calls;
  for (int unit = 0; unit < layout.unit_count(); ++unit) {
    const Tensor whole = layout.view(engine.borrow(unit, std::nullopt), {false, unit});
    std::vector<float> values(whole.elements());
    engine.stream().download(whole, std::as_writable_bytes(std::span(values)));
    outcome.weights.insert(outcome.weights.end(), values.begin(), values.end());
  }
  engine.finish();
  return outcome;
}

// Returns each rank's outcome, after checking it against a plain run on one rank.
std::vector<Outcome> same_as_one_rank(const ModelLayout& layout, const EngineOptions& options, int ranks,
                                      StreamRole slow_stream) {
  const EngineOptions plain{.micro_batches = options.micro_batches, .gradient_type = options.gradient_type};
  const Outcome alone = train_on_noise(layout, plain, slow_stream, *make_single_rank_communicator());
  std::vector<Outcome> outcomes =
      on_ranks(ranks, [&](Communicator& own) { return train_on_noise(layout, options, slow_stream, own); });
  for (const Outcome& outcome : outcomes) {
    REQUIRE(outcome.norms == alone.norms);
    REQUIRE((outcome.weights == alone.weights));
  }
  return outcomes;
}

class RandomJob {
 public:
  explicit RandomJob(int seed) : generator_(seed) {}

  int from(int least, int most) { return std::uniform_int_distribution(least, most)(generator_); }
  bool coin() { return from(0, 1) == 1; }
  StreamRole slow_stream() {
    return std::array{StreamRole::compute, StreamRole::communication, StreamRole::to_device}.at(from(0, 2));
  }

  // The first unit is long enough for a pipeline of several pieces, and some ranks own nothing of the last.
  ModelLayout layout() { return layout_with({from(200'000, 600'000), from(2, 50'000), from(2, 5000)}); }

  EngineOptions options(int ranks) {
    return {.stage = from(2, 3),
            .micro_batches = from(1, 3 * ranks),
            .gradient_type = coin() ? DType::f32 : DType::bf16,
            .offloads_state = coin(),
            .offloads_frozen = coin(),
            .hybrid_sharding = coin(),
            .overlaps_update = true};
  }

  // Uneven hosts, whose ranks may be dealt out in any order.
  std::vector<std::string> host_names() {
    std::vector<std::string> names;
    for (int host = from(2, 4); host > 0; --host) names.insert(names.end(), from(1, 4), std::to_string(host));
    if (coin()) std::ranges::shuffle(names, generator_);
    return names;
  }

 private:
  std::mt19937 generator_;
};

TEST_CASE("on any hosts, the bits are those of one rank, and the network carries what was planned",
          "[hosts]") {
  const int seed = GENERATE(range(0, 16));
  RandomJob job(seed);
  const std::vector<std::string> names = job.host_names();
  const int ranks = static_cast<int>(names.size());
  const ModelLayout layout = job.layout();
  EngineOptions options = job.options(ranks);
  options.hosts = Hosts::named(names);
  CAPTURE(seed, names, options.stage, options.micro_batches, options.hybrid_sharding);

  const std::vector<Outcome> outcomes = same_as_one_rank(layout, options, ranks, job.slow_stream());
  std::vector<int64_t> by_host(options.hosts.count());
  for (int rank = 0; rank < ranks; ++rank) {
    by_host[options.hosts.host_of(rank)] += outcomes[rank].network_bytes;
  }
  const Traffic planned = step_traffic({&layout, options, 0, ranks}, forward_and_backward(layout)).host;
  CHECK(std::ranges::max(by_host) == planned.total_bytes());
  const int64_t gradient_bytes = layout.grains() * grain_elements * 4;
  CHECK(planned.gradient_bytes <= 2 * gradient_bytes * ceil_div(options.micro_batches, ranks));
}

TEST_CASE("in shared memory, the bits are those of one rank, and no gradient is sent", "[hosts]") {
  const int seed = GENERATE(range(0, 10));
  RandomJob job(seed);
  const int ranks = job.from(2, 5);
  const ModelLayout layout = job.layout();
  EngineOptions options = job.options(ranks);
  options.hosts = Hosts::of_size(ranks);
  CAPTURE(seed, ranks, options.stage, options.micro_batches);
  for (const Outcome& outcome : same_as_one_rank(layout, options, ranks, job.slow_stream())) {
    CHECK(outcome.calls == 0);
  }
}

TEST_CASE("the planned calls are a close bound on the reduction's sends and receives", "[hosts]") {
  const int ranks_per_host = GENERATE(3, 9);
  const ModelLayout layout = layout_with({3'000'000});
  std::vector<std::string> names(9);
  for (int rank = 0; rank < 9; ++rank) names[rank] = std::to_string(rank / ranks_per_host);
  // A second round adds one more reduction to a step, and nothing else.
  const auto calls_by_rank = [&](int64_t rounds) {
    const EngineOptions options{.micro_batches = 9 * rounds, .hosts = Hosts::named(names)};
    return on_ranks(9, [&](Communicator& own) {
      return train_on_noise(layout, options, StreamRole::to_host, own).calls;
    });
  };
  const std::vector<int64_t> one = calls_by_rank(1);
  std::vector<int64_t> added = calls_by_rank(2);
  std::ranges::transform(added, one, added.begin(), std::minus{});
  const int64_t planned = reduction_calls({&layout, {.hosts = Hosts::named(names)}, 0, 9});
  CHECK(std::ranges::max(added) <= planned);
  CHECK(std::ranges::max(added) >= planned * 9 / 10);
}

TEST_CASE("planned hosts are like found ones, and the last may be smaller", "[hosts]") {
  const Hosts planned = Hosts::of_size(3).with_ranks(7);
  const Hosts found = Hosts::named(std::vector<std::string>{"z", "z", "z", "a", "a", "a", "m"});
  for (const Hosts& hosts : {planned, found}) {
    CHECK(std::array{hosts.count(), hosts.largest(), hosts.smallest(), hosts.host_of(5)} ==
          std::array{3, 3, 1, 1});
    CHECK(hosts.positions(2) == Range{6, 7});
    CHECK(hosts.are_consecutive());
    CHECK_FALSE(hosts.share_memory());
  }
  CHECK_FALSE(Hosts::named(std::vector<std::string>{"a", "b", "a"}).are_consecutive());
}

}  // namespace
}  // namespace zrun::test
