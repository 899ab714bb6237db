#include "runtime/train/publishing/hub_budget.h"

#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "test/support/checks.h"

namespace zrun::test {
namespace {

TEST_CASE("the uploaded saves leave room for the model, and are spread over the run", "[saving]") {
  constexpr int64_t checkpoint_bytes = 30;
  constexpr int64_t model_bytes = 10;
  std::mt19937 random(GENERATE(range(0, 200)));
  Config config;
  config.publishing.hub_model_id = "org/run";
  if (random() % 2 == 0) config.publishing.hub_total_limit = 1 + (random() % 3);
  const StorageBudget budget(config, checkpoint_bytes, model_bytes);
  const int64_t saves = 1 + static_cast<int64_t>(random() % 40);
  const int64_t first_room = model_bytes + static_cast<int64_t>(random() % 400);
  int64_t room = first_room;
  int64_t sent = 0;
  StorageBudget::Moment moment{.total_steps = saves};
  for (moment.step = 1; moment.step <= saves; ++moment.step) {
    moment.saves_left = saves - moment.step + 1;
    if (!budget.admits(moment, room)) continue;
    CHECK(moment.step - moment.sent_step <= ceil_div(saves, budget.affordable_saves(first_room) + 1));
    room -= checkpoint_bytes;
    CHECK(room >= model_bytes);
    ++sent;
    moment.sent_step = moment.step;
    if (moment.saves_held == config.publishing.hub_total_limit) {
      room += checkpoint_bytes;
    } else {
      ++moment.saves_held;
    }
  }
  CHECK(sent == (budget.needed_bytes(saves) <= first_room ? saves : budget.affordable_saves(first_room)));
}

TEST_CASE("a run that saves every second stays under the Hub's limit on commits", "[saving]") {
  CommitAllowance allowance;
  std::vector<int> times;
  for (int second = 1000; second < 20'000; ++second) {
    if (!allowance.allows(second)) continue;
    for (int commit = 0; commit < 2; ++commit) {
      allowance.spend(second);
      times.push_back(second);
    }
  }
  for (size_t i = 120; i < times.size(); ++i) REQUIRE(times[i] - times[i - 120] > 3600);
  CHECK(times.size() > 400);
}

}  // namespace
}  // namespace zrun::test
