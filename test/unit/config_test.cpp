#include "core/text_file.h"
#include "model/hf_config.h"
#include "runtime/config_keys.h"
#include "test/support/checks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {
namespace {

const std::string minimal = "base_model: m\nlearning_rate: 1e-5\ndatasets:\n  - path: d.jsonl\n";

Config load(const std::string& text, const std::vector<Override>& overrides = {}) {
  const ScratchFolder folder;
  return load_config(folder.write("train.cfg", text), overrides);
}

TEST_CASE("the state's type follows bf16 unless it is given", "[config]") {
  CHECK(load(minimal).state_type() == DType::bf16);
  CHECK(load(minimal + "bf16: false").state_type() == DType::f32);
  CHECK(load(minimal + "bf16: auto\noptimizer_state: fp32").state_type() == DType::f32);
}

TEST_CASE("values are read as people type them", "[config]") {
  const Config config = load(
      "\xef\xbb\xbf---\r\n# モデル\r\n\r\nbase_model: \"模型 1\"  \r\nlearning_rate: '2.E-4'\r\n"
      "max_steps: 10_000\r\nseed: 010\r\nsave_strategy: no\r\ngradient_checkpointing: Yes\r\n"
      "adapter:\r\nsample_packing: false\r\nwarmup_steps: ~\r\nflash_attention: true\r\n"
      "datasets: [{path: d, type: , split: train}]\r\n---\r\n");
  CHECK(config.base_model == "模型 1");
  CHECK(config.learning_rate == 2e-4);
  CHECK(config.max_steps == 10000);
  CHECK(config.seed == 10);
  CHECK(config.save_strategy == SaveStrategy::never);
  CHECK(config.gradient_checkpointing);
  CHECK(!config.warmup_steps);
  CHECK(config.datasets.at(0).type == RowType::tokenized);
  CHECK(config.notices == std::vector<std::string>{"these keys have no effect in zrun: flash_attention"});
}

TEST_CASE("flags replace the file's values, even wrong ones", "[config]") {
  const Config config =
      load(minimal + "zero_stage: 9\nmax_steps: 5\n", {{"zero_stage", "1"},
                                                       {"zero_stage", "3"},
                                                       {"max_steps", ""},
                                                       {"output_dir", "a: #b"},
                                                       {"datasets", "[{path: x.txt, type: completion}]"}});
  CHECK(config.zero_stage == 3);
  CHECK(!config.max_steps);
  CHECK(config.output_dir == "a: #b");
  REQUIRE(config.datasets.size() == 1);
  CHECK(config.datasets[0].path == "x.txt");
}

TEST_CASE("a fault in the configuration is named with its line and the way out", "[config]") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"learning_rte: 1", ":5: unknown key 'learning_rte'; did you mean 'learning_rate'?"},
      {"Zero-Stage: 1", "did you mean 'zero_stage'?"},
      {"    tpye: completion", ":5: unknown key 'tpye'; did you mean 'type'?"},
      {"max_steps = 10", ":5: the file is YAML; write 'max_steps: 10'"},
      {"```", ":5: remove the Markdown fence"},
      {"seed:\u00a01", ":5: a non-breaking space follows 'seed'"},
      {"max_steps:10", ":5: the file is YAML; write 'max_steps: 10'"},
      {"  - path = b.jsonl", ":5: a dataset must be 'key: value' lines"},
      {"  - type: completion", ":5: this dataset has no 'path'"},
      {"\tseed: 1", "indent with spaces"},
      {"max_steps: ten", ":5: max_steps must be a whole number"},
      {"max_steps: 1,000", "not '1,000'"},
      {"micro_batch_size: 0", "micro_batch_size must be a whole number from 1"},
      {"weight_decay: .nan", "weight_decay must be a number"},
      {"bf16: [true]", "bf16 must be true or false, not a list"},
      {"base_model: other", ":5: 'base_model' is set twice"},
      {"adapter: lora", ":5: adapter is not supported"},
      {"optimizer_state: int8", "optimizer_state 'int8' is not supported; use one of bf16, fp32"},
      {"warmup_steps: 5\nwarmup_ratio: 0.1", "not both"},
      {"seed: x\nthreads: y", "2 faults"},
      {"---\nseed: 1", "several YAML documents"},
      {"seed: " + std::string(100'000, '['), "nested deeper"},
      {"#" + std::string(mebi, ' '), "limit"},
  }));
  const std::string file = fmt::format("{}{}\n", minimal, text);
  CHECK_THAT(refusal_of([&] { load(file); }), ContainsSubstring(message));
}

TEST_CASE("an empty configuration lists what it needs", "[config]") {
  CHECK_THAT(refusal_of([] { load(""); }),
             ContainsSubstring("'base_model' is missing") && ContainsSubstring("'datasets' is missing"));
}

TEST_CASE("the manual lists every key", "[config]") {
  const std::string manual = read_text_file(source_path("docs/configuration.md"), mebi);
  for (const std::string_view key : supported_keys()) {
    CHECK_THAT(manual, ContainsSubstring(fmt::format("`{}`", key)));
  }
}

TEST_CASE("a model option that zrun lacks is refused by name", "[config]") {
  const auto [change, message] = GENERATE(table<std::string, std::string>({
      {R"({"model_type": "gemma2"})", "model_type 'gemma2' is not supported"},
      {R"({"architectures": ["LlamaForSequenceClassification"]})", "LlamaForSequenceClassification"},
      {R"({"hidden_act": "gelu"})", "hidden_act 'gelu' is not supported"},
      {R"({"attention_dropout": 0.1})", "attention_dropout 0.1 is not supported"},
      {R"({"rope_parameters": {"rope_type": "yarn"}})", "rope_type 'yarn' is not supported"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "type 'dynamic' is not supported"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})",
       "partial_rotary_factor 0.5 is not supported"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"num_key_value_heads": 3})", "a divisor of num_attention_heads (4)"},
      {R"({"head_dim": 7})", "even"},
      {R"({"hidden_size": "64"})", "'hidden_size' must be a whole number"},
      {R"({"vocab_size": 18446744073709551615})", "'vocab_size' must be a whole number"},
      {R"({"intermediate_size": null})", "'intermediate_size' is missing"},
  }));
  Json config = read_json_object(source_path("test/fixtures/models/llama/config.json"), mebi);
  config.merge_patch(Json::parse(change));
  CHECK_THAT(refusal_of([&] { parse_hf_config({config, "config.json"}); }), ContainsSubstring(message));
}

}  // namespace
}  // namespace zrun::test
