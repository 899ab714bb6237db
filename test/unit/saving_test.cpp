// Whole runs, on a disk that fails at each operation in turn.

#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <set>
#include <thread>

#include "checkpoint/output_folder.h"
#include "checkpoint/saved_state.h"
#include "comm/every_rank.h"
#include "core/stopwatch.h"
#include "runtime/train/trainer.h"
#include "test/support/checks.h"
#include "test/support/failing_files.h"
#include "test/support/ranks.h"
#include "test/support/scratch_folder.h"
#include "test/support/volatile_files.h"

namespace zrun::test {
namespace {

using namespace std::chrono_literals;
using Texts = std::vector<std::string>;

struct SavingFixture {
  SavingFixture() {
    local_files().make_folders(config.model.base_model);
    folder.write("model/config.json", R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 16,
        "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true})");
    config.data.datasets = {
        {folder.write("rows.jsonl", "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5]}").string()}};
  }

  // What both ranks threw, or nothing. Each message of the run goes to `on_message` and into `log`.
  std::string run(const Config& job, FileSystem& files) {
    log.clear();
    const Console console{.write = [&](std::string_view text) {
      log += text;
      on_message(text);
    }};
    const Texts errors = on_ranks(2, [&](Communicator& communicator) -> std::string {
      try {
        train(job, communicator, console, {}, files);
      } catch (const SharedError& error) {
        return error.what();
      }
      return "";
    });
    REQUIRE(errors[0] == errors[1]);
    return errors[0];
  }

  std::string uninterrupted_weights() {
    FailingFiles healthy;
    REQUIRE(run(config, healthy).empty());
    std::string weights = weights_in(config.saving.output_dir);
    local_files().remove_all(config.saving.output_dir);
    return weights;
  }

  // All that looks complete is whole, and the newest checkpoint leads to `want`. Returns its step, or 0.
  int64_t check_remains(const std::string& want) {
    if (local_files().exists(config.saving.output_dir / "config.json")) {
      REQUIRE((weights_in(config.saving.output_dir) == want));
    }
    const OutputFolder output(local_files(), config.saving.output_dir);
    const std::vector<int64_t> steps = output.checkpoint_steps();
    for (const int64_t step : steps) {
      REQUIRE(open_checkpoint(local_files(), output.checkpoint(step))->verify({}).empty());
    }
    if (steps.empty()) return 0;
    // Most faults leave the same few checkpoints, so each arrangement of them is resumed once.
    if (!resumed.insert(local_files().list(config.saving.output_dir)).second) return steps.back();
    Config again = config;
    again.saving.auto_resume_from_checkpoints = true;
    FailingFiles healthy;
    REQUIRE(run(again, healthy).empty());
    REQUIRE((weights_in(config.saving.output_dir) == want));
    for (const std::string& name : local_files().list(config.saving.output_dir)) {
      REQUIRE((!name.starts_with(".") || name == ".zrun-model.json"));
    }
    return steps.back();
  }

  static std::string weights_in(const Path& model) {
    return read_file(local_files(), model / "model.safetensors", mebi);
  }

  ScratchFolder folder;
  Config config{.model = {.base_model = folder.path() / "model", .reinit_weights = true},
                .data = {.dataset_prepared_path = folder.path() / "cache", .sequence_len = 4},
                .batch = {.max_steps = 2},
                .optimizer = {.learning_rate = 0.01},
                .hardware = {.threads = 1},
                .saving = {.output_dir = folder.path() / "out",
                           .final_save_timeout = 0s,
                           .save_total_limit = 1,
                           .save_steps = 1}};
  std::string log;
  std::function<void(std::string_view)> on_message = [](std::string_view /*text*/) {};
  std::set<Texts> resumed;
};

TEST_CASE_METHOD(SavingFixture, "a fault at any file operation leaves the old checkpoint or the new one",
                 "[saving]") {
  using Fault = FailingFiles::Fault;
  const auto [fault, length] =
      GENERATE(table<Fault, int64_t>({{Fault::broken, gibi}, {Fault::full, gibi}, {Fault::broken, 1}}));
  const std::string want = uninterrupted_weights();
  std::set<int64_t> survivors;
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(fault, length, operation);
    local_files().remove_all(config.saving.output_dir);
    FailingFiles files({operation, operation + length}, fault);
    const std::string error = run(config, files);
    if (!files.has_failed()) break;
    const std::string said = log + error;
    CAPTURE(said);
    const auto has_said = [&](const std::string& text) { return said.find(text) != std::string::npos; };
    if (fault == Fault::broken) REQUIRE(has_said("Input/output error"));
    // Only a fault before the first step or in the last save may end a run.
    if (!error.empty() && has_said("step 1/2")) REQUIRE(has_said("step 2/2"));
    if (fault == Fault::full) {
      for (const std::string& name : local_files().list(config.saving.output_dir)) {
        if (has_said("step 1/2")) REQUIRE(!name.starts_with(".zrun-incomplete"));
      }
    }
    const int64_t announced =
        has_said("checkpoint-2 (") ? 2 : static_cast<int64_t>(has_said("checkpoint-1 ("));
    const int64_t survivor = check_remains(want);
    REQUIRE(survivor >= announced);
    survivors.insert(survivor);
  }
  CHECK(survivors == std::set<int64_t>{0, 1, 2});
}

TEST_CASE_METHOD(SavingFixture,
                 "a power loss after any file operation leaves the old checkpoint or the new one",
                 "[saving]") {
  const std::string want = uninterrupted_weights();
  VolatileFiles files(config.saving.output_dir);
  std::vector<size_t> announcements;
  on_message = [&](std::string_view text) {
    if (text.starts_with("saved")) announcements.push_back(files.history().size());
  };
  REQUIRE(run(config, files).empty());
  on_message = [](std::string_view /*text*/) {};
  REQUIRE(announcements.size() == 2);

  const std::vector<VolatileFiles::Image> history = files.history();
  for (size_t moment = 0; moment < history.size(); ++moment) {
    CAPTURE(moment);
    local_files().remove_all(config.saving.output_dir);
    for (const auto& [path, bytes] : history[moment]) {
      local_files().make_folders((config.saving.output_dir / path).parent_path());
      folder.write((config.saving.output_dir / path).string(), bytes);
    }
    // The three images of the last operation before an announcement must already hold its checkpoint.
    REQUIRE(check_remains(want) >=
            std::ranges::count_if(announcements, [&](size_t at) { return at <= moment + 3; }));
  }
  for (const VolatileFiles::Image& image : std::span(history).last(3)) CHECK(image.contains("config.json"));
}

TEST_CASE_METHOD(SavingFixture, "a write to the weights that is lost unnoticed is never published",
                 "[saving]") {
  config.batch.max_steps = 1;
  config.optimizer.lr_scheduler = ScheduleKind::constant;
  config.saving.save_strategy = GENERATE(SaveStrategy::never, SaveStrategy::steps);
  const std::string want = uninterrupted_weights();
  for (int lost = 0;; ++lost) {
    CAPTURE(lost);
    local_files().remove_all(config.saving.output_dir);
    std::atomic<int> writes = 0;
    FailingFiles files;
    files.loses_write = [&](const Path& path, int64_t /*offset*/) {
      return path.filename() == "model.safetensors" && writes++ == lost;
    };
    const std::string error = run(config, files);
    if (writes <= lost) break;
    REQUIRE_THAT(log + error, ContainsSubstring("although all ranks have written it"));
    REQUIRE(files.exists(config.saving.output_dir / "config.json") == error.empty());
    check_remains(want);
  }
}

TEST_CASE_METHOD(SavingFixture, "no two saves have the same name, also across runs", "[saving]") {
  config.saving.overwrite_output_dir = true;
  std::mutex mutex;
  std::set<Path> names;
  FailingFiles files;
  files.before_write = [&](const Path& path) {
    const std::scoped_lock lock(mutex);
    if (path.filename() == "model.safetensors") names.insert(path.parent_path());
  };
  for (int runs = 0; runs < 2; ++runs) REQUIRE(run(config, files).empty());
  CHECK(names.size() == 6);
}

TEST_CASE_METHOD(SavingFixture, "a file system that loses a rank's bytes is refused before step 1",
                 "[saving]") {
  FailingFiles files;
  files.loses_write = [](const Path& /*path*/, int64_t offset) { return offset > 0; };
  CHECK_THAT(run(config, files), ContainsSubstring("loses data when several hosts write parts of one file"));
  CHECK(files.list(config.saving.output_dir).empty());
}

TEST_CASE_METHOD(SavingFixture, "a failed last save says what is left", "[saving]") {
  config.batch.max_steps = 3;
  config.saving.save_steps = 2;
  const auto [full_from, said] = GENERATE(
      table<std::string, std::string>({{"step 1/3", "The run has no checkpoint"},
                                       {"step 3/3", "checkpoint-2, so a resume repeats the steps after 2"}}));
  FailingFiles files;
  on_message = [&, from = full_from](std::string_view text) {
    if (text.starts_with(from)) files.claimed_free_bytes = 0;
  };
  CHECK_THAT(run(config, files), ContainsSubstring(said));
}

TEST_CASE_METHOD(SavingFixture, "a disk without room for a rolling checkpoint gets a message", "[saving]") {
  config.batch.max_steps = 3;
  config.saving.save_steps = 3;
  config.saving.max_unsaved_minutes = 1e-9;
  FailingFiles files;
  files.claimed_free_bytes = 150 * kibi;
  CHECK(run(config, files).empty());
  CHECK_THAT(log, ContainsSubstring("minutes of training may be unsaved, because saving"));
  CHECK_THAT(log, !ContainsSubstring("checkpoint-1 (") && ContainsSubstring("checkpoint-3 ("));
}

TEST_CASE("a kill while a checkpoint is deleted loses none of the user's files", "[saving]") {
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(operation);
    const ScratchFolder folder;
    FailingFiles dying({operation, gibi});
    OutputFolder output(dying, folder.path());
    std::filesystem::copy(source_path("test/fixtures/checkpoint-v1/bf16"), output.checkpoint(2));
    folder.write("checkpoint-2/notes.txt", "mine");
    folder.write("checkpoint-2/config.json", "edited");
    try {
      output.remove_checkpoint(output.checkpoint(2));
    } catch (const SystemError&) {
      OutputFolder(local_files(), folder.path()).recover();
    }
    if (local_files().exists(output.checkpoint(2))) continue;
    REQUIRE(local_files().list(folder.path()) == Texts{"kept"});
    REQUIRE(local_files().list(folder.path() / "kept/checkpoint-2") == Texts{"config.json", "notes.txt"});
    if (!dying.has_failed()) break;
  }
}

TEST_CASE_METHOD(SavingFixture, "training waits only for state that it would overwrite", "[saving]") {
  const std::string want = [&] {
    config.batch.max_steps = 5;
    config.saving.save_steps = 2;
    config.saving.save_total_limit.reset();
    return uninterrupted_weights();
  }();
  // The disk stands still until step 3 has been taken, or for long enough to show that it cannot be.
  const auto [from_copy, holds_writes] =
      GENERATE(table<bool, bool>({{false, false}, {false, true}, {true, true}}));
  const bool must_wait = holds_writes && !from_copy;
  config.saving.save_from_copy = from_copy;
  std::promise<void> step_taken;
  const std::shared_future<void> taken = step_taken.get_future();
  on_message = [&](std::string_view text) {
    if (text.starts_with("step 3/5")) step_taken.set_value();
  };
  std::atomic<bool> overtaken = true;
  FailingFiles files;
  (holds_writes ? files.before_write : files.before_sync) = [&](const Path& path) {
    if (path.filename() != "model.safetensors" || !overtaken) return;
    if (taken.wait_for(must_wait ? 300ms : 60s) == std::future_status::timeout) overtaken = false;
  };
  REQUIRE(run(config, files).empty());
  CHECK(overtaken == !must_wait);

  on_message = [](std::string_view /*text*/) {};
  for (const char* later : {"checkpoint-4", "checkpoint-5"}) {
    local_files().remove_all(config.saving.output_dir / later);
  }
  CHECK(check_remains(want) == 2);
}

TEST_CASE_METHOD(SavingFixture, "a checkpoint that does not fit names the shortfall, and is tried again",
                 "[saving]") {
  config.batch.max_steps = 12;
  config.saving.save_steps = 4;
  config.saving.save_total_limit.reset();
  FailingFiles files;
  on_message = [&](std::string_view text) {
    if (text.starts_with("step  4/")) files.claimed_free_bytes = 100;
    if (text.starts_with("step  6/")) files.claimed_free_bytes = gibi;
  };
  CHECK(run(config, files).empty());
  CHECK_THAT(log, ContainsSubstring("checkpoint of step 4 failed") &&
                      ContainsSubstring("checkpoint of step 5 failed") &&
                      ContainsSubstring("has 100 B free"));
  CHECK(OutputFolder(files, config.saving.output_dir).checkpoint_steps() == std::vector<int64_t>{7, 8, 12});
}

TEST_CASE_METHOD(SavingFixture, "a checkpoint is published while the ranks are busy", "[saving]") {
  bool has_appeared = false;
  config.saving.save_from_copy = true;
  config.batch.max_steps = 3;
  std::promise<void> step_taken;
  const std::shared_future<void> taken = step_taken.get_future();
  FailingFiles files;
  files.before_sync = [&](const Path& path) {
    if (path.filename() != "probe") taken.wait_for(60s);
  };
  on_message = [&](std::string_view text) {
    if (!text.starts_with("step 2/3")) return;
    step_taken.set_value();
    for (const Stopwatch watch; !has_appeared && watch.seconds() < 60; std::this_thread::sleep_for(1ms)) {
      has_appeared = local_files().exists(config.saving.output_dir / "checkpoint-1");
    }
  };
  CHECK(run(config, files).empty());
  CHECK(has_appeared);
}

TEST_CASE_METHOD(SavingFixture, "a run that could not save is refused before step 1", "[saving]") {
  config.batch.max_steps = 50;
  config.saving.save_total_limit.reset();
  FailingFiles files;
  files.claimed_free_bytes = 50 * kibi;
  CHECK_THAT(run(config, files), ContainsSubstring("short") && ContainsSubstring("save_strategy: no"));
  CHECK_THAT(log, !ContainsSubstring("loss"));
  files.claimed_free_bytes = mebi;
  CHECK(run(config, files).empty());
  CHECK_THAT(log,
             ContainsSubstring("later checkpoints will fail") && ContainsSubstring("set save_total_limit"));
}

TEST_CASE_METHOD(SavingFixture, "a finished run waits for space rather than lose its work", "[saving]") {
  const std::string want = uninterrupted_weights();
  config.saving.final_save_timeout = 100s;
  FailingFiles files;
  on_message = [&](std::string_view text) {
    if (text.starts_with("step 2/2")) files.claimed_free_bytes = 0;
    if (text.find("will keep trying") != std::string_view::npos) files.claimed_free_bytes = gibi;
  };
  CHECK(run(config, files).empty());
  CHECK_THAT(log, ContainsSubstring("will keep trying"));
  CHECK((weights_in(config.saving.output_dir) == want));
}

TEST_CASE_METHOD(SavingFixture, "save_total_limit spares the only checkpoint that opens", "[saving]") {
  config.batch.max_steps = 3;
  FailingFiles files;
  on_message = [&](std::string_view text) {
    for (const char* name : {"checkpoint-2", "checkpoint-3"}) {
      if (text.find(name) != std::string_view::npos) {
        local_files().remove_all(config.saving.output_dir / name / "model.safetensors");
      }
    }
  };
  CHECK(run(config, files).empty());
  CHECK_THAT(log, ContainsSubstring("old checkpoints were not deleted"));
  CHECK(open_checkpoint(files, config.saving.output_dir / "checkpoint-1")->verify({}).empty());
}

TEST_CASE("a kill while a model replaces an older one leaves the old or the new, never a mixture",
          "[saving]") {
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(operation);
    const ScratchFolder folder;
    FailingFiles dying({operation, gibi});
    OutputFolder output(dying, folder.path());
    const auto stage = [&](const char* contents, const Texts& names) {
      const Path staged = output.staging(contents);
      local_files().make_folders(staged);
      for (const std::string& name : names) folder.write((staged / name).string(), contents);
      return staged;
    };
    OutputFolder(local_files(), folder.path())
        .publish_model(stage("old", {"config.json", "model.safetensors", "old.py"}), {},
                       EarlierModel::replaced);
    folder.write("vocab.json", "mine");
    try {
      output.publish_model(stage("new", {"config.json", "model.safetensors"}), {}, EarlierModel::replaced);
    } catch (const SystemError&) {
      OutputFolder(local_files(), folder.path()).recover();
    }
    const std::string found = read_file(local_files(), folder.path() / "config.json", kibi);
    REQUIRE(read_file(local_files(), folder.path() / "model.safetensors", kibi) == found);
    const Texts names = found == "new" ? Texts{"superseded-1"} : Texts{"old.py", "vocab.json"};
    Texts all{".zrun-model.json", "config.json", "model.safetensors"};
    all.insert(all.end(), names.begin(), names.end());
    REQUIRE(local_files().list(folder.path()) == all);
    if (found == "new") REQUIRE(local_files().list(folder.path() / "superseded-1") == Texts{"vocab.json"});
    if (dying.has_failed()) continue;
    CHECK(found == "new");
    break;
  }
}

}  // namespace
}  // namespace zrun::test
