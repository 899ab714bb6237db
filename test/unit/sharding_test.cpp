#include <random>

#include "runtime/session/hardware/host_cores.h"
#include "runtime/train/reporting/training_log.h"
#include "sharding/layout.h"
#include "test/support/checks.h"

namespace zrun::test {
namespace {

TEST_CASE("parameters and gaps tile a unit, and so do the ranks' shares", "[sharding]") {
  std::mt19937 generator(1);
  for (int trial = 0; trial < 300; ++trial) {
    ModelLayout layout;
    layout.add_unit(UnitKind::layer);
    for (size_t count = 1 + (generator() % 6); count > 0; --count) {
      layout.add_parameter("p", {static_cast<int64_t>(1 + (generator() % (trial % 2 == 0 ? 9 : 30000)))});
    }
    std::vector<Range> pieces = layout.gaps(0);
    for (const Parameter& parameter : layout.parameters()) {
      REQUIRE(parameter.elements.begin % block_elements == 0);
      pieces.push_back(parameter.elements);
    }
    std::ranges::sort(pieces, {}, &Range::begin);
    const Partition partition{layout.units()[0].trained_elements(), static_cast<int>(1 + (generator() % 40))};
    std::vector<Range> shares;
    for (int rank = 0; rank < partition.ranks; ++rank) {
      shares.push_back(partition.owned(rank));
      REQUIRE(shares.back().end % grain_elements == 0);
    }
    for (const std::vector<Range>& tiling : {pieces, shares}) {
      int64_t end = 0;
      for (const Range piece : tiling) REQUIRE(piece.begin == std::exchange(end, piece.end));
      REQUIRE(end == partition.elements);
    }
  }
}

TEST_CASE("learning rates, epochs and perplexities equal those of a real axolotl job's log", "[sharding]") {
  // Its warm-up of 16 steps is the default, and an epoch is 805 micro-batches of 6 rows, 3 to a step.
  const StepPlan plan(
      {.batch = {.micro_batch_size = 6, .max_steps = 536}, .optimizer = {.learning_rate = 5e-5}},
      int64_t{805} * 6, 18);
  CHECK(plan.learning_rate(1) == 0);
  CHECK(plan.learning_rate(17) == 5e-05);
  CHECK(plan.learning_rate(536) == 4.5624881569172885e-10);
  const auto [step, rate, epoch, loss, ppl] = GENERATE(table<int64_t, double, double, double, double>(
      {{10, 2.8125000000000003e-05, 0.037267080745341616, 3.1896, 24.27871},
       {20, 4.9995893860576395e-05, 0.07453416149068323, 3.1828, 24.11418},
       {100, 4.692220363767833e-05, 0.37267080745341613, 3.1794, 24.03233},
       {260, 2.7563136081260582e-05, 0.968944099378882, 3.1261, 22.78494},
       {270, 2.6056951632860976e-05, 1.0037267080745342, 3.0867, 21.90467},
       {300, 2.1537291949324007e-05, 1.115527950310559, 3.0993, 22.18242}}));
  CHECK(plan.learning_rate(step) == rate);
  CHECK(plan.epochs_done(step) == epoch);
  CHECK(perplexity(loss) == ppl);
}

TEST_CASE("learning rates equal those of DeepSpeed's schedulers", "[sharding]") {
  // From DeepSpeed 0.19.6, at steps 1, 2, 4, 7 and 12.
  const auto [kind, own, rates] = GENERATE(table<ScheduleKind, DeepSpeedSchedule, std::vector<double>>({
      {ScheduleKind::constant_with_warmup,
       {.warmup_min_lr = 1e-4},
       {1e-4, 1e-4, 0.0020795579640093577, 3e-3, 3e-3}},
      {ScheduleKind::constant_with_warmup,
       {.warms_up_linearly = true},
       {0, 0, 0.0012000000000000001, 3e-3, 3e-3}},
      {ScheduleKind::linear,
       {.warmup_min_lr = 1e-4},
       {1e-4, 1e-4, 0.0020795579640093577, 3e-3, 0.0009285714285714287}},
      {ScheduleKind::cosine,
       {},
       {0, 0, 0.0020478185834579563, 0.0028514681565234433, 0.00014883184347655684}},
      {ScheduleKind::cosine,
       {.warms_up_linearly = true, .warmup_min_ratio = 0.1, .cos_min_ratio = 0.2},
       {0, 0.00030000000000000003, 0.0013800000000000002, 0.0028811626414829033, 0.0007188373585170973}},
  }));
  const Schedule schedule{
      .kind = kind, .peak_learning_rate = 3e-3, .warmup_steps = 5, .total_steps = 12, .deepspeed = own};
  CHECK(std::vector{schedule.learning_rate(1), schedule.learning_rate(2), schedule.learning_rate(4),
                    schedule.learning_rate(7), schedule.learning_rate(12)} == rates);
}

TEST_CASE("a DeepSpeed schedule warms up for two steps at least", "[sharding]") {
  const StepPlan plan(
      {.batch = {.max_steps = 9},
       .optimizer = {.learning_rate = 1, .warmup_steps = 0, .deepspeed_schedule = DeepSpeedSchedule{}}},
      10, 1);
  CHECK(plan.learning_rate(2) == 0);
  CHECK(plan.learning_rate(3) == 1);
}

TEST_CASE("warm-up follows axolotl's rule", "[sharding]") {
  CHECK(choose_warmup_steps(0, {}, 1000) == 0);
  CHECK(choose_warmup_steps(1, {}, 1000) == 2);
  CHECK(choose_warmup_steps({}, 0.05, 59) == 2);
  CHECK(choose_warmup_steps({}, {}, 1000) == 30);
  CHECK(choose_warmup_steps({}, {}, 100000) == 100);
}

TEST_CASE("an epoch's last step takes the samples that are left", "[sharding]") {
  const StepPlan plan({.batch = {.num_epochs = 2.5}, .saving = {.save_steps = 0.5}}, 10, 4);
  CHECK(plan.total_steps() == 8);
  CHECK(plan.positions(3) == Range{8, 10});
  CHECK(plan.positions(4) == Range{0, 4});
  CHECK(plan.epoch_index(4) == 1);
  CHECK(plan.save_interval() == 4);
}

TEST_CASE("ranks share the cores that they may use", "[sharding]") {
  const CoreSet all(0xffff);
  const CoreSet low(0x00ff);
  const CoreSet high(0xff00);
  CHECK(share_of_cores(all, std::vector(5, all), {}) == 3);
  CHECK(share_of_cores(all, std::vector(20, all), {}) == 1);
  CHECK(share_of_cores(low, std::vector{low, low, high, high}, {}) == 4);
  CHECK(share_of_cores(all, std::vector(2, all), 2.25) == 2);
}

}  // namespace
}  // namespace zrun::test
