// Whole runs, on a disk that fails at each operation in turn.

#include "checkpoint/output_folder.h"
#include "runtime/job.h"
#include "runtime/trainer.h"
#include "test/support/checks.h"
#include "test/support/failing_files.h"
#include "test/support/ranks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

constexpr Range never{gibi, gibi};

struct SavingFixture {
  SavingFixture() {
    local_files().make_folders(config.base_model);
    folder.write("model/config.json", R"({"model_type": "llama", "vocab_size": 300, "hidden_size": 16,
        "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true})");
    config.datasets = {
        {folder.write("rows.jsonl", "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [4, 5]}").string()}};
  }

  // What each rank threw, or nothing.
  static std::vector<std::string> run(const Config& job, FileSystem& files, std::string* log = nullptr) {
    const Console console{.write = [log](std::string_view text) {
      if (log != nullptr) *log += text;
    }};
    return on_ranks(2, [&](Communicator& communicator) -> std::string {
      try {
        train(job, communicator, console, files);
      } catch (const SharedError& error) {
        return error.what();
      }
      return "";
    });
  }

  static std::string weights_in(const Path& model) {
    return read_file(local_files(), model / "model.safetensors", mebi);
  }

  ScratchFolder folder;
  Config config{.base_model = folder.path() / "model",
                .reinit_weights = true,
                .dataset_prepared_path = folder.path() / "cache",
                .sequence_len = 4,
                .max_steps = 2,
                .learning_rate = 0.01,
                .threads = 1,
                .output_dir = folder.path() / "out",
                .save_total_limit = 1,
                .save_steps = 1};
};

TEST_CASE_METHOD(SavingFixture,
                 "a run that dies at any file operation keeps a checkpoint that resumes to the same bytes",
                 "[saving]") {
  FailingFiles healthy(never);
  REQUIRE(run(config, healthy) == std::vector<std::string>(2));
  const std::string want = weights_in(config.output_dir);
  OutputFolder output(local_files(), config.output_dir);

  bool had_checkpoint = false;
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(operation);
    local_files().remove_all(config.output_dir);
    FailingFiles dying({operation, gibi});
    const std::vector<std::string> errors = run(config, dying);
    REQUIRE(errors[0] == errors[1]);
    if (!dying.has_failed()) break;
    REQUIRE_THAT(errors[0], ContainsSubstring("No space left"));
    if (local_files().exists(config.output_dir / "config.json")) {
      REQUIRE((weights_in(config.output_dir) == want));
    }

    const std::vector<int64_t> steps = output.checkpoint_steps();
    REQUIRE(!(had_checkpoint && steps.empty()));
    if (steps.empty()) continue;
    had_checkpoint = true;
    Config resumed = config;
    resumed.resume_from_checkpoint = output.checkpoint(steps.back());
    REQUIRE(run(resumed, healthy)[0].empty());
    REQUIRE((weights_in(config.output_dir) == want));
  }
  CHECK(had_checkpoint);
}

TEST_CASE_METHOD(SavingFixture, "a failed checkpoint is reported and cleared away, and the run goes on",
                 "[saving]") {
  config.save_total_limit.reset();
  FailingFiles briefly_full({40, 41});
  std::string log;
  CHECK(run(config, briefly_full, &log) == std::vector<std::string>(2));
  CHECK_THAT(
      log, ContainsSubstring("saving the checkpoint of step 1 failed") && ContainsSubstring("No space left"));
  CHECK(local_files().list(config.output_dir) ==
        std::vector<std::string>{"checkpoint-2", "config.json", "model.safetensors", "trainer_state.json"});
}

TEST_CASE("a kill while a model replaces an older one leaves the old or the new, never a mixture",
          "[saving]") {
  for (int64_t operation = 0;; ++operation) {
    CAPTURE(operation);
    const ScratchFolder folder;
    FailingFiles dying({operation, gibi});
    OutputFolder output(dying, folder.path());
    local_files().make_folders(output.staging());
    for (const char* name : {"config.json", "model.safetensors"}) {
      folder.write(name, "old");
      folder.write((output.staging() / name).string(), "new");
    }
    folder.write("chat_template.jinja", "old");
    try {
      output.publish_model();
    } catch (const SystemError&) {
      OutputFolder(local_files(), folder.path()).recover();
    }
    const std::string found = read_file(local_files(), folder.path() / "config.json", kibi);
    REQUIRE(read_file(local_files(), folder.path() / "model.safetensors", kibi) == found);
    REQUIRE(local_files().list(folder.path()).size() == (found == "new" ? 2U : 3U));
    if (dying.has_failed()) continue;
    CHECK(found == "new");
    break;
  }
}

}  // namespace
}  // namespace zrun::test
