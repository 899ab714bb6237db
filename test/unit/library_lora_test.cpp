// The library's Model with an adapter, and which checkpoints a Model accepts.

#include "test/support/checks.h"
#include "test/support/model_runs.h"

namespace zrun::test::library_lora {
namespace {

const SampleOptions short_responses{.max_new_tokens = 6};

ModelOptions with_adapter(int stage, LoraOptions lora = {}) {
  return {
      .optimizer = {.stage = stage}, .sequence_len = 20, .sampling_batch_size = 4, .lora = std::move(lora)};
}

std::string failure_on_one_rank(const Path& base, const ModelOptions& options,
                                const std::function<void(Optimizer&)>& call) {
  try {
    Job job;
    Model model(job, base, options);
    call(model.optimizer());
  } catch (const Error& error) {
    return error.status() == ExitStatus::bad_input ? error.what() : "(another status)";
  }
  return "(accepted)";
}

Path save_one_step(const ModelOptions& options, const Path& folder) {
  return on_models(1, tiny_model("llama"), options,
                   [&](Model& model, Job&) {
                     ModelHistory().add_step(model, paired_prompts(2), short_responses);
                     return model.optimizer().save(folder);
                   })
      .front();
}

TEST_CASE("a Model lists each bias after its weight, and takes values in that order", "[model]") {
  Job job;
  Model model(job, tiny_model("qwen2"), {.sequence_len = 20});
  Optimizer& optimizer = model.optimizer();
  const std::vector<UnitShapes> units = optimizer.units();
  constexpr size_t q_bias = 2;
  REQUIRE(units[1][q_bias].name == "model.layers.0.self_attn.q_proj.bias");
  REQUIRE(units[1][q_bias + 1].name == "model.layers.0.self_attn.k_proj.weight");
  const auto first_values = [&] {
    std::vector<float> values;
    for (const Values& tensor : optimizer.weights(1)) {
      values.push_back(*static_cast<const float*>(tensor.data));
    }
    return values;
  };
  const std::vector<float> before = first_values();

  // Every tensor of the layer has a gradient, and only one has a learning rate.
  const std::vector<float> ones(mebi, 1);
  std::vector<Values> gradients = optimizer.weights(1);
  for (Values& gradient : gradients) gradient.data = ones.data();
  size_t tensors = 0;
  for (const UnitShapes& unit : units) tensors += unit.size();
  std::vector<AdamW> settings(tensors, {.learning_rate = 0});
  settings[units[0].size() + q_bias].learning_rate = 0.1;
  optimizer.add_gradients(1, gradients);
  optimizer.step(settings);
  const std::vector<float> after = first_values();
  for (size_t index = 0; index < before.size(); ++index) {
    CHECK((after[index] != before[index]) == (index == q_bias));
  }
}

TEST_CASE("an adapter trains with the same bits on any ranks, resumed or not", "[model]") {
  const ScratchFolder folder;
  const auto last_step = [&](int ranks, int stage, int64_t until, const char* name) {
    return on_models(ranks, tiny_model("llama"), with_adapter(stage),
                     [&](Model& model, Job&) {
                       ModelHistory history;
                       model.optimizer().resume(folder.path() / name);
                       while (model.optimizer().steps() < until) {
                         history = {};
                         history.add_step(model, paired_prompts(4), short_responses);
                       }
                       model.optimizer().save(folder.path() / name, {.background = true});
                       return history;
                     })
        .back();
  };
  const ModelHistory want = last_step(1, 2, 3, "whole");
  CHECK(want.gradient_norms.back() > 0);
  last_step(3, 3, 2, "stopped");
  CHECK(last_step(2, 2, 3, "stopped") == want);
}

TEST_CASE("a checkpoint is refused by a model that would give it another meaning", "[model]") {
  const ScratchFolder folder;
  const Path other_rope = folder.path() / "other-rope";
  std::filesystem::copy(tiny_model("llama"), other_rope);
  std::string config = read_file(local_files(), other_rope / "config.json", mebi);
  folder.write("other-rope/config.json", config.replace(config.find("500.0"), 5, "900.0"));

  const ModelOptions full{.sequence_len = 20};
  const Path model = save_one_step(full, folder.path() / "full");
  const auto load_model = [&](Optimizer& optimizer) { optimizer.load(model); };
  const auto resume_model = [&](Optimizer& optimizer) { optimizer.resume(model.parent_path()); };
  CHECK_THAT(failure_on_one_rank(other_rope, full, load_model), ContainsSubstring("differ in rope_theta"));
  CHECK_THAT(failure_on_one_rank(other_rope, full, resume_model), ContainsSubstring("differ in rope_theta"));
  CHECK(failure_on_one_rank(model, full, load_model) == "(accepted)");
  CHECK_THAT(failure_on_one_rank(model, full, resume_model),
             ContainsSubstring("another run, which differs in base_model's weights"));

  const Path adapter = save_one_step(with_adapter(2), folder.path() / "adapter");
  const auto load_adapter = [&](Optimizer& optimizer) { optimizer.load(adapter); };
  CHECK_THAT(failure_on_one_rank(tiny_model("llama"), with_adapter(2, {.alpha = 4}), load_adapter),
             ContainsSubstring("lora_alpha (16 then, 4 now)"));
  CHECK_THAT(failure_on_one_rank(model, with_adapter(2), load_adapter),
             ContainsSubstring("base_model's weights"));
  CHECK_THAT(failure_on_one_rank(model, with_adapter(2, {.adapter = adapter}), load_adapter),
             ContainsSubstring("trained on other weights"));
  CHECK_THAT(failure_on_one_rank(model, with_adapter(2, {.rank = 0}), load_adapter),
             ContainsSubstring("LoRA rank"));
}

}  // namespace
}  // namespace zrun::test::library_lora
