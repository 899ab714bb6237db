#include <zrun/optimizer.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>
#include <ranges>

#include "checkpoint/manifest.h"
#include "core/random.h"
#include "runtime/api/arguments.h"
#include "test/support/library_ranks.h"
#include "test/support/scratch_folder.h"
#include "test/support/uneven_device.h"

namespace zrun::test {
namespace {

using Floats = std::vector<float>;
using Catch::Matchers::ContainsSubstring;

// A scalar, a unit that some ranks own nothing of, one that spans grains, and an empty one.
const std::vector<UnitShapes> odd_units{
    {{"scale", {}}, {"wide", {3, 5000}}}, {{"small", {7}}}, {}, {{"rare", {300}}, {"größe", {2, 3, 700}}}};

int64_t count_of(const NamedShape& tensor) { return TensorInfo{"", tensor.shape}.elements(); }

Floats seeded_floats(uint64_t seed, int64_t count) {
  std::mt19937_64 generator(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(static_cast<int>(generator() % 2001) - 1000) / 1024;
  return values;
}

std::vector<Values> views_of(std::vector<Floats>& tensors) {
  std::vector<Values> views;
  views.reserve(tensors.size());
  for (Floats& tensor : tensors) {
    views.push_back({tensor.empty() ? nullptr : tensor.data(), std::ssize(tensor)});
  }
  return views;
}

// Empty where the rank has no gradient.
std::vector<Floats> draw_unit(int unit, uint64_t seed, int rank, bool with_gaps) {
  std::vector<Floats> tensors;
  for (const NamedShape& tensor : odd_units[unit]) {
    const uint64_t key = extend_key(extend_key(seed, rank), tensors.size());
    const bool absent = with_gaps && key % 8 < (tensor.name == "rare" ? 7 : 2);
    tensors.push_back(absent ? Floats() : seeded_floats(key, count_of(tensor)));
  }
  return tensors;
}

void set_seeded_weights(Optimizer& optimizer, int rank) {
  for (int unit = 0; unit < std::ssize(odd_units); ++unit) {
    std::vector<Floats> values = draw_unit(unit, unit, rank, false);
    optimizer.set_weights(unit, views_of(values));
  }
}

Floats all_weights(Optimizer& optimizer) {
  Floats all;
  for (int unit = 0; unit < std::ssize(optimizer.units()); ++unit) {
    for (const Values& values : optimizer.weights(unit)) {
      const DType type = type_for(values.type);
      Floats decoded(values.count);
      decode_floats(
          type,
          {static_cast<const std::byte*>(values.data), static_cast<size_t>(stored_bytes(type, values.count))},
          decoded);
      all.insert(all.end(), decoded.begin(), decoded.end());
    }
  }
  return all;
}

// AdamW as PyTorch documents it, for all ranks at once and in double precision.
class PlainAdamW {
 public:
  PlainAdamW() {
    for (int unit = 0; unit < std::ssize(odd_units); ++unit) {
      units_.emplace_back();
      for (const Floats& values : draw_unit(unit, unit, 0, false)) {
        const std::vector<double> zeros(values.size());
        units_.back().push_back({{values.begin(), values.end()}, zeros, zeros});
      }
    }
  }

  void add(int unit, const std::vector<Floats>& gradients, double scale) {
    for (size_t index = 0; index < gradients.size(); ++index) {
      std::vector<double>& sum = units_[unit][index].gradient;
      sum.resize(std::max(sum.size(), gradients[index].size()));
      for (size_t i = 0; i < gradients[index].size(); ++i) sum[i] += scale * gradients[index][i];
    }
  }

  void discard() {
    for (Kept& tensor : units_ | std::views::join) tensor.gradient.clear();
  }

  double norm() const {
    double squares = 0;
    for (const Kept& tensor : units_ | std::views::join) {
      for (const double value : tensor.gradient) squares += value * value;
    }
    return std::sqrt(squares);
  }

  void step(const AdamW& with, double limit) {
    const double clipping = std::min(1.0, limit / (norm() + 1e-6));
    for (Kept& tensor : units_ | std::views::join) {
      if (tensor.gradient.empty()) continue;
      ++tensor.updates;
      for (size_t i = 0; i < tensor.gradient.size(); ++i) {
        const double gradient = clipping * tensor.gradient[i];
        tensor.mean[i] += (1 - with.beta1) * (gradient - tensor.mean[i]);
        tensor.square[i] += (1 - with.beta2) * ((gradient * gradient) - tensor.square[i]);
        tensor.weights[i] *= 1 - (with.learning_rate * with.weight_decay);
        tensor.weights[i] -=
            with.learning_rate * tensor.mean[i] / (1 - std::pow(with.beta1, tensor.updates)) /
            (std::sqrt(tensor.square[i] / (1 - std::pow(with.beta2, tensor.updates))) + with.epsilon);
      }
    }
    discard();
  }

  double largest_distance(const Floats& got) const {
    double largest = 0;
    size_t at = 0;
    for (const Kept& tensor : units_ | std::views::join) {
      for (const double want : tensor.weights) {
        const double distance = std::abs(got.at(at++) - want);
        if (!(distance <= largest)) largest = distance;
      }
    }
    return largest;
  }

 private:
  struct Kept {
    std::vector<double> weights, mean, square, gradient;
    int updates = 0;
  };
  std::vector<std::vector<Kept>> units_;
};

constexpr AdamW brisk{
    .learning_rate = 0.01, .beta1 = 0.8, .beta2 = 0.9, .epsilon = 1e-3, .weight_decay = 0.5};

// Makes calls in a seeded order, beside the plain loops. Returns the largest error in a weight or a norm.
double follow_seeded_calls(Optimizer& optimizer, const Job& job, uint64_t seed) {
  PlainAdamW plain;
  set_seeded_weights(optimizer, job.rank());
  std::mt19937_64 generator(seed);
  double error = 0;
  const auto compare_norm = [&](double got) {
    const double distance = std::abs(got - plain.norm()) / (plain.norm() + 1);
    if (!(distance <= error)) error = distance;
  };
  for (int call = 0; call < 30; ++call) {
    const uint64_t choice = generator() % 16;
    const int unit = static_cast<int>(generator() % odd_units.size());
    if (choice < 10) {
      const uint64_t key = generator();
      std::vector<Floats> own = draw_unit(unit, key, job.rank(), true);
      optimizer.add_gradients(unit, views_of(own), {.scale = 0.5F, .more_follow = choice % 2 == 0});
      for (Floats& values : own) std::ranges::fill(values, NAN);
      for (int rank = 0; rank < job.ranks(); ++rank) plain.add(unit, draw_unit(unit, key, rank, true), 0.5);
    } else if (choice == 10) {
      compare_norm(optimizer.gradient_norm());
    } else if (choice == 11) {
      optimizer.weights(unit);
    } else if (choice == 12) {
      optimizer.discard_gradients();
      plain.discard();
    } else {
      compare_norm(optimizer.step(brisk, 50).gradient_norm);
      plain.step(brisk, 50);
    }
  }
  return std::max(plain.largest_distance(all_weights(optimizer)), error);
}

void take_seeded_steps(Optimizer& optimizer, int rank, int64_t until) {
  while (optimizer.steps() < until) {
    for (int unit = 0; unit < std::ssize(odd_units); ++unit) {
      std::vector<Floats> gradients = draw_unit(unit, extend_key(optimizer.steps(), unit), 0, true);
      if (rank > 0) gradients.assign(gradients.size(), {});
      optimizer.add_gradients(unit, views_of(gradients));
    }
    optimizer.step(brisk);
  }
}

std::string bad_input_in(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.status() == ExitStatus::bad_input ? error.what() : "another status";
  }
  return "no error";
}

}  // namespace

TEST_CASE("any order of calls gives AdamW's result, in any stage, with either stream held back",
          "[library]") {
  using enum StreamRole;
  struct Case {
    int ranks;
    int stage;
    bool offloads_state;
    StreamRole slow_stream;
  };
  const std::vector<Case> cases{
      {1, 0, true, communication},  {3, 1, false, communication}, {5, 2, false, communication},
      {1, 3, false, communication}, {3, 0, false, communication}, {5, 1, true, communication},
      {1, 2, false, communication}, {3, 3, false, communication}, {5, 0, false, communication},
      {1, 1, false, communication}, {3, 2, true, communication},  {5, 3, false, communication},
      {1, 0, false, compute},       {3, 1, false, compute},       {5, 2, false, compute},
      {1, 3, true, compute},        {3, 0, false, compute},       {5, 1, false, compute},
      {1, 2, false, compute},       {3, 3, false, compute},       {5, 0, true, compute},
      {1, 1, false, compute},       {3, 2, false, compute},       {5, 3, false, compute}};
  for (int trial = 0; trial < std::ssize(cases); ++trial) {
    const int ranks = cases[trial].ranks;
    const EngineOptions options{.stage = cases[trial].stage, .offloads_state = cases[trial].offloads_state};
    CAPTURE(trial);
    const std::vector<double> errors = on_jobs(ranks, [&](Job& job) {
      auto state = std::make_unique<detail::OptimizerState>(job.state());
      state->layout = layout_for(odd_units);
      state->hardware = std::make_unique<Hardware>(
          std::make_unique<UnevenDevice>(1, cases[trial].slow_stream), *job.state().control);
      state->start({}, "",
                   [&] { return std::make_unique<Session>(*state->hardware, state->layout, options); });
      Optimizer optimizer(std::move(state));
      return follow_seeded_calls(optimizer, job, trial);
    });
    for (const double error : errors) CHECK(error < 2e-6);
  }
}

TEST_CASE("two optimizers share a job", "[library]") {
  const auto weights = on_jobs(3, [](Job& job) {
    Optimizer first(job, odd_units, {.stage = 2});
    Optimizer second(job, odd_units, {.stage = 3});
    for (Optimizer* optimizer : {&first, &second}) set_seeded_weights(*optimizer, job.rank());
    for (int64_t step = 1; step <= 4; ++step) {
      for (Optimizer* optimizer : {&first, &second}) take_seeded_steps(*optimizer, job.rank(), step);
    }
    return std::pair(all_weights(first), all_weights(second));
  });
  CHECK(weights[0].first == weights[2].second);

  const auto messages = on_jobs(2, [](Job& job) {
    const Optimizer unused(job, odd_units);
    Optimizer first(job, odd_units);
    Optimizer second(job, odd_units);
    return bad_input_in([&] { (job.rank() == 0 ? first : second).gradient_norm(); });
  });
  CHECK_THAT(messages[0], ContainsSubstring("different optimizers"));
}

TEST_CASE("a checkpoint goes on with the same bits on other ranks and stages", "[library]") {
  const auto state = GENERATE(StatePrecision::fp32, StatePrecision::bf16, StatePrecision::int8);
  const ScratchFolder folder;
  const auto train = [&](int ranks, int stage, int64_t until, const Path& output) {
    return on_jobs(ranks, [&](Job& job) {
      Optimizer optimizer(job, odd_units, {.stage = stage, .weights = Precision::bf16, .state = state});
      const std::optional<CheckpointFiles> files = optimizer.resume(output);
      if (!files) set_seeded_weights(optimizer, job.rank());
      expect(!files || *files == CheckpointFiles{{"place", std::string("0\0", 2)}}, "the saved file");
      take_seeded_steps(optimizer, job.rank(), until);
      optimizer.save(output, {.files = {{"place", std::to_string(job.rank()) + '\0'}}});
      return all_weights(optimizer);
    });
  };
  train(5, 3, 3, folder.path() / "stopped");
  train(1, 0, 5, folder.path() / "stopped");
  CHECK(train(3, 1, 9, folder.path() / "stopped")[2] == train(2, 2, 9, folder.path() / "whole")[0]);
}

TEST_CASE("saving loses no checkpoint, and a resume takes the newest sound one of the last run",
          "[library]") {
  const ScratchFolder folder;
  const Path output = folder.path() / "out";
  std::string notes;
  Job job({.notify = [&](const std::string& line) { notes += line + "\n"; }});
  const auto started = [&] {
    auto optimizer = std::make_unique<Optimizer>(job, odd_units);
    set_seeded_weights(*optimizer, 0);
    return optimizer;
  };
  const auto optimizer = started();
  for (const int64_t step : {1, 2, 3, 3}) {
    take_seeded_steps(*optimizer, 0, step);
    optimizer->save(output, {.files = {{"place", "abc"}}, .keep = 2});
  }
  CHECK(local_files().list(output) == std::vector<std::string>{"checkpoint-2", "checkpoint-3"});

  folder.write("out/checkpoint-3/place", "abd");
  const auto resumed = started();
  CHECK_THAT(bad_input_in([&] { resumed->load(output / "checkpoint-3"); }),
             ContainsSubstring("place is damaged"));
  CHECK(all_weights(*resumed) == all_weights(*started()));
  resumed->resume(output);
  CHECK(resumed->steps() == 2);
  CHECK_THAT(notes, ContainsSubstring("warning: skipping"));

  const auto other_run = started();
  take_seeded_steps(*other_run, 0, 4);
  other_run->save(output, {.keep = 1});
  CHECK(local_files().list(output) == std::vector<std::string>{"checkpoint-4", "superseded-1"});
  CHECK(local_files().list(output / "superseded-1").size() == 2);
  local_files().remove_all(output / "checkpoint-4" / manifest_name);
  CHECK_THAT(bad_input_in([&] { resumed->resume(output); }), ContainsSubstring("no checkpoint in"));

  Optimizer other(job, {{{"wide", {5000, 3}}}});
  CHECK_THAT(bad_input_in([&] { other.resume(output / "superseded-1"); }),
             ContainsSubstring("wide is [3, 5000], not [5000, 3]"));
}

TEST_CASE("a background save holds the state of its step, while training continues", "[library]") {
  const ScratchFolder folder;
  const int stage = GENERATE(1, 2, 3);
  const auto results = on_jobs(3, [&](Job& job) {
    const OptimizerOptions options{.stage = stage, .weights = Precision::bf16};
    std::vector<Floats> at_save;
    {
      Optimizer optimizer(job, odd_units, options);
      set_seeded_weights(optimizer, job.rank());
      for (int64_t step = 1; step <= 6; ++step) {
        take_seeded_steps(optimizer, job.rank(), step);
        at_save.push_back(all_weights(optimizer));
        optimizer.save(folder.path(), {.background = true});
      }
    }  // The destructor waits for the last save.
    Optimizer reader(job, odd_units, options);
    bool all_match = true;
    for (int64_t step = 1; step <= 6; ++step) {
      reader.load(folder.path() / fmt::format("checkpoint-{}", step));
      all_match = all_weights(reader) == at_save[step - 1] && all_match;
    }
    return all_match;
  });
  CHECK(results == std::vector(3, true));
}

TEST_CASE("a resume refuses another run, and a load starts a new one that deletes nothing of it",
          "[library]") {
  const ScratchFolder folder;
  std::string notes;
  Job job({.notify = [&](const std::string& line) { notes += line + "\n"; }});
  Optimizer first(job, odd_units, {.run_settings = {{"dataset", "poems"}}});
  set_seeded_weights(first, 0);
  take_seeded_steps(first, 0, 2);
  const Path saved = first.save(folder.path());

  Optimizer other(job, odd_units, {.run_settings = {{"dataset", "code"}}});
  CHECK_THAT(bad_input_in([&] { other.resume(folder.path()); }),
             ContainsSubstring("another run, which differs in dataset (poems then, code now)"));
  CHECK(other.steps() == 0);
  other.load(saved);
  CHECK_THAT(notes, ContainsSubstring("a new run starts from it"));
  for (const int64_t step : {3, 4, 5}) {
    take_seeded_steps(other, 0, step);
    other.save(folder.path(), {.keep = 1});
  }
  take_seeded_steps(other, 0, 6);
  CHECK(local_files().list(folder.path()) == std::vector<std::string>{"checkpoint-2", "checkpoint-5"});
}

TEST_CASE("a run that diverges keeps its last sound checkpoint, after a restart too", "[library]") {
  const ScratchFolder folder;
  Job job;
  std::vector<Floats> overflowing{Floats(7, INFINITY)};
  for (int start = 0; start < 2; ++start) {
    Optimizer optimizer(job, odd_units);
    if (!optimizer.resume(folder.path())) {
      set_seeded_weights(optimizer, 0);
      for (const int64_t step : {1, 2, 3}) {
        take_seeded_steps(optimizer, 0, step);
        optimizer.save(folder.path(), {.keep = 1});
      }
    }
    optimizer.add_gradients(1, views_of(overflowing));
    REQUIRE(optimizer.step(brisk).skipped);
    optimizer.save(folder.path(), {.keep = 1});
    CHECK(local_files().list(folder.path()).front() == "checkpoint-2");
  }
}

TEST_CASE("a save that fails does so on every rank, and training continues", "[library]") {
  const ScratchFolder folder;
  const Path blocked = folder.write("file", "");
  const auto messages = on_jobs(3, [&](Job& job) {
    Optimizer optimizer(job, odd_units);
    set_seeded_weights(optimizer, job.rank());
    std::string message;
    try {
      optimizer.save(blocked / "out");
    } catch (const Error& error) {
      message = error.what();
    }
    take_seeded_steps(optimizer, job.rank(), 1);
    optimizer.save(folder.path() / "out");
    return message;
  });
  CHECK_THAT(messages[2], ContainsSubstring(blocked.string()));
  CHECK(local_files().exists(folder.path() / "out" / "checkpoint-1" / manifest_name));
}

TEST_CASE("a gradient that is not finite on one rank changes nothing on any", "[library]") {
  const auto results = on_jobs(3, [](Job& job) {
    Optimizer optimizer(job, odd_units);
    set_seeded_weights(optimizer, job.rank());
    const Floats before = all_weights(optimizer);
    std::vector<Floats> gradient{Floats(7, job.rank() == 2 ? INFINITY : 1)};
    optimizer.add_gradients(1, views_of(gradient));
    return optimizer.step(brisk).skipped && all_weights(optimizer) == before &&
           optimizer.gradient_norm() == 0;
  });
  CHECK(results == std::vector(3, true));
}

TEST_CASE("wrong arguments are refused with their cause", "[library]") {
  Job job;
  const auto making = [&](const std::vector<UnitShapes>& units, const OptimizerOptions& options = {}) {
    return bad_input_in([&] { const Optimizer optimizer(job, units, options); });
  };
  CHECK_THAT(making({{}}), ContainsSubstring("no tensor"));
  CHECK_THAT(making({{{"a", {1}}}, {{"a", {2}}}}), ContainsSubstring("two tensors are named 'a'"));
  CHECK_THAT(making({{{"\xff", {1}}}}), ContainsSubstring("UTF-8"));
  CHECK_THAT(making({{{"a", {-2, -3}}}}), ContainsSubstring("[-2, -3]"));
  CHECK_THAT(making({{{"a", {INT64_MAX, 4}}}}), ContainsSubstring("from 1 to"));
  CHECK_THAT(making(odd_units, {.stage = 4}), ContainsSubstring("stage"));
  CHECK_THAT(making(odd_units, {.threads = 0}), ContainsSubstring("threads"));
  CHECK_THAT(making(odd_units, {.gpu = 0}), ContainsSubstring("other than cpu"));

  Optimizer optimizer(job, odd_units);
  CHECK_THAT(bad_input_in([&] { optimizer.weights(1); }), ContainsSubstring("no weights yet"));
  CHECK_THAT(bad_input_in([&] { optimizer.step(brisk); }), ContainsSubstring("no weights yet"));
  set_seeded_weights(optimizer, 0);
  std::vector<Floats> short_one{Floats(6)};
  std::vector<Floats> whole{Floats(7)};
  CHECK_THAT(bad_input_in([&] { optimizer.weights(4); }), ContainsSubstring("from 0 to 3"));
  CHECK_THAT(bad_input_in([&] { optimizer.add_gradients(0, views_of(whole)); }),
             ContainsSubstring("has 2 tensors"));
  CHECK_THAT(bad_input_in([&] { optimizer.add_gradients(1, views_of(short_one)); }),
             ContainsSubstring("has 7 elements"));
  CHECK_THAT(bad_input_in([&] { optimizer.step({.learning_rate = NAN}); }),
             ContainsSubstring("learning rate"));
  CHECK_THAT(bad_input_in([&] { optimizer.step({.beta2 = 1}); }), ContainsSubstring("beta2"));
  CHECK_THAT(bad_input_in([&] { optimizer.step(brisk, 0); }), ContainsSubstring("above 0"));
  optimizer.add_gradients(1, views_of(whole));
  CHECK_THAT(bad_input_in([&] { optimizer.set_weights(1, views_of(whole)); }),
             ContainsSubstring("step first"));
  const ScratchFolder folder;
  for (const char* name : {"../up", "manifest.pb", "model.safetensors", ".receipt-0", ""}) {
    CHECK_THAT(bad_input_in([&] { optimizer.save(folder.path() / "out", {.files = {{name, ""}}}); }),
               ContainsSubstring("cannot hold a file"));
  }
  CHECK(optimizer.steps() == 0);

  const auto messages = on_jobs(2, [](Job& one_of_two) {
    return bad_input_in([&] { const Optimizer differing(one_of_two, {{{"a", {one_of_two.rank() + 1}}}}); });
  });
  CHECK_THAT(messages[0], ContainsSubstring("rank 1 has other tensors"));
}

}  // namespace zrun::test
