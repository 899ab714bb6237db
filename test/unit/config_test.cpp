#include "model/hf_config.h"
#include "runtime/config/axolotl_keys.h"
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
  CHECK(load(minimal + "optimizer: paged_adamw_8bit").state_type() == DType::int8);
  CHECK(load(minimal + "optimizer_state: bf16\noptimizer: adamw_8bit").state_type() == DType::bf16);
}

TEST_CASE("values are read as people type them", "[config]") {
  const Config config = load(
      "\xef\xbb\xbf---\r\n# モデル\r\n\r\nbase_model: \"模型 1\"  \r\nlearning_rate: '2.E-4'\r\n"
      "max_steps: 10_000\r\nseed: 010\r\nsave_strategy: no\r\ngradient_checkpointing: Yes\r\n"
      "adapter:\r\nsample_packing: false\r\nwarmup_steps: ~\r\nflash_attention: true\r\n"
      "datasets: [{path: d, type: , split: train}]\r\n---\r\n");
  CHECK(config.model.base_model == "模型 1");
  CHECK(config.optimizer.learning_rate == 2e-4);
  CHECK(config.batch.max_steps == 10000);
  CHECK(config.seed == 10);
  CHECK(config.saving.save_strategy == SaveStrategy::never);
  CHECK(config.model.gradient_checkpointing);
  CHECK(!config.optimizer.warmup_steps);
  CHECK(config.data.datasets.at(0).type == RowType::tokenized);
  CHECK(config.notices == std::vector<std::string>{"these keys have no effect in zrun: flash_attention"});
}

TEST_CASE("flags replace the file's values, even wrong ones", "[config]") {
  const Config config =
      load(minimal + "zero_stage: 9\nmax_steps: 5\n", {{"zero_stage", "1"},
                                                       {"zero_stage", "3"},
                                                       {"max_steps", ""},
                                                       {"output_dir", "a: #b"},
                                                       {"datasets", "[{path: x.txt, type: completion}]"}});
  CHECK(config.sharding.zero_stage == 3);
  CHECK(!config.batch.max_steps);
  CHECK(config.saving.output_dir == "a: #b");
  REQUIRE(config.data.datasets.size() == 1);
  CHECK(config.data.datasets[0].path == "x.txt");
}

TEST_CASE("gradient_checkpointing: offload holds in any order of keys, but yields to a flag", "[config]") {
  const std::string offload = "gradient_checkpointing: offload\n";
  const std::string off = "activation_offloading: false\n";
  CHECK(load(minimal + offload + off).model.activation_offloading);
  CHECK(load(minimal + off + offload).model.activation_offloading);
  CHECK(load(minimal + off, {{"gradient_checkpointing", "offload"}}).model.activation_offloading);
  CHECK(!load(minimal + offload, {{"activation_offloading", "false"}}).model.activation_offloading);
  CHECK_THAT(load(minimal + offload + off).notices.at(0), ContainsSubstring("offload overrides"));
  CHECK(load(minimal + offload).notices.empty());
}

TEST_CASE("an error in the configuration is named with its line and the way out", "[config]") {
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
      {"bf16: [true]", "bf16 must be true, false or auto, not a list"},
      {"base_model: other", ":5: 'base_model' is set twice"},
      {"gptq: true", ":5: gptq is not supported"},
      {"fsdp: [ful_shard]", "each option of fsdp must be one of full_shard,"},
      {"fp8: true", "fp8 is not supported; use bf16: true"},
      {"peft_autocast_adapter_dtype: no", "peft_autocast_adapter_dtype is not supported"},
      {"save_safetensors: off", "save_safetensors must be true"},
      {"tf32: banana", ":5: tf32 must be true, false or auto, not 'banana'"},
      {"flash_attention: 2", "flash_attention must be true or false, not '2'"},
      {"    trust_remote_code: maybe", "trust_remote_code must be true or false"},
      {"optimizer: sgd", "optimizer 'sgd' is not supported; use one of adamw_torch,"},
      {"memory: 80", "memory must be a size with its unit"},
      {"warmup_steps: 5\nwarmup_ratio: 0.1", "not both"},
      {"seed: x\nthreads: y", "2 errors"},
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

Config load_with_deepspeed(const std::string& json, const std::string& keys = "",
                           std::vector<Override> overrides = {}) {
  const ScratchFolder folder;
  overrides.push_back({"deepspeed", folder.write("ds.json", json).string()});
  return load(minimal + keys, overrides);
}

TEST_CASE("a ds_config's explicit values become the run's", "[config]") {
  const Config config = load_with_deepspeed(
      R"({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3,
          "gradient_clipping": 0, "bfloat16": {"enabled": false}, "zero_optimization": {"stage": 1},
          "optimizer": {"type": "Adam", "params": {"betas": [0.8, 0.9], "eps": 1e-6, "torch_adam": true}},
          "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 5e3}}})",
      "bf16: auto\nlr_scheduler: cosine\nmicro_batch_size: 2.0");
  CHECK(config.batch.global_batch_size == 24);
  CHECK(config.batch.gradient_accumulation_steps == 3);
  CHECK(config.optimizer.adamw.max_grad_norm == 0);
  CHECK(!config.model.bf16);
  CHECK(config.sharding.zero_stage == 1);
  CHECK(config.optimizer.adamw.beta1 == 0.8);
  CHECK(config.optimizer.adamw.beta2 == 0.9);
  CHECK(config.optimizer.adamw.epsilon == 1e-6);
  CHECK(config.optimizer.adamw.weight_decay == 0.01);
  CHECK(config.optimizer.warmup_steps == 1000);
  CHECK(config.batch.max_steps == 5000);
}

TEST_CASE("auto in a ds_config leaves train.cfg's values", "[config]") {
  const Config config = load_with_deepspeed(
      R"({"train_batch_size": "auto", "gradient_clipping": "auto", "zero_optimization": {"stage": "auto"},
          "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
          "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                        "warmup_num_steps": "auto", "total_num_steps": "auto"}}})",
      "max_grad_norm: 0.3\nadam_beta2: 0.95\nwarmup_ratio: 0.1");
  CHECK(config.optimizer.adamw.max_grad_norm == 0.3);
  CHECK(config.optimizer.adamw.beta2 == 0.95);
  CHECK(config.optimizer.learning_rate == 1e-5);
  CHECK(config.sharding.zero_stage == 2);
  CHECK(config.optimizer.lr_scheduler == ScheduleKind::linear);
  CHECK((!config.batch.global_batch_size && !config.optimizer.warmup_steps && !config.batch.max_steps));
  CHECK(config.notices.empty());
}

TEST_CASE("with a ds_config the defaults are DeepSpeed's, and a flag chooses the stage", "[config]") {
  CHECK(load_with_deepspeed("{}").state_type() == DType::f32);
  CHECK(load_with_deepspeed("{}").sharding.zero_stage == 0);
  CHECK(load_with_deepspeed("{}", "optimizer: adamw_8bit").state_type() == DType::int8);
  const std::string offloading = R"({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}})";
  CHECK(load_with_deepspeed(offloading).sharding.offload_optimizer);
  CHECK(!load_with_deepspeed(offloading, "offload_optimizer: false").sharding.offload_optimizer);
  CHECK(load_with_deepspeed("{}", "optimizer_state: bf16").state_type() == DType::bf16);
  CHECK(load_with_deepspeed("{}", "zero_stage: 3").sharding.zero_stage == 3);
  CHECK(load_with_deepspeed(R"({"zero_optimization": {"stage": 3}})", "", {{"zero_stage", "1"}})
            .sharding.zero_stage == 1);
  CHECK(load(minimal + "deepspeed: false").state_type() == DType::bf16);
}

TEST_CASE("parameter offload streams only an adapter's base", "[config]") {
  const std::string lora = "adapter: lora\nlora_r: 2\nlora_alpha: 2\nlora_target_linear: true\n";
  const std::string offloading = R"({"zero_optimization": {"offload_param": {"device": "cpu"}}})";
  CHECK(load_with_deepspeed(offloading, lora).model.layer_offloading);
  CHECK(load(minimal + lora + "fsdp_config: {fsdp_offload_params: true}").model.layer_offloading);
  CHECK(!load_with_deepspeed(offloading, lora + "layer_offloading: false").model.layer_offloading);
  CHECK(!load_with_deepspeed(offloading).model.layer_offloading);
}

TEST_CASE("a ds_config is read as people type it", "[config]") {
  const Config config = load_with_deepspeed(
      "\xef\xbb\xbf// \"a\r\n{ # b,\r\n \"_note\": \"http://c/*\\\",]#\", /* d\r\n*/ \"gradient_clipping\": "
      "\"0.5\",\r\n"
      "\"optimizer\": {\"type\": \"adamw\", \"params\": {\"betas\": [0.5, 0.6,], /**/},}, // e\r\n}\r\n");
  CHECK(config.optimizer.adamw.max_grad_norm == 0.5);
  CHECK(config.optimizer.adamw.beta2 == 0.6);
}

TEST_CASE("an error in a ds_config is named with the way out", "[config]") {
  const auto [json, keys, message] = GENERATE(table<std::string, std::string, std::string>({
      {R"({"zero_optimization": {"stage": 3}})", "zero_stage: 2", "train.cfg:5 sets zero_stage to '2'"},
      {R"({"bf16": {"enabled": true}})", "bf16: no", "ds.json: bf16.enabled is 'true', but"},
      {R"({"optimizer": {"params": {"lr": 0.1}}})", "", "optimizer.params.lr is '0.1', but"},
      {R"({"optimizer": {"params": {"betas": [0.9, 1]}}})", "",
       "betas[1] must be a number from 0 to below 1"},
      {R"({"optimizer": {"params": {"betas": [0.9]}}})", "", "a list of two numbers"},
      {R"({"optimizer": {"params": {"bias_correction": false}}})", "",
       "bias_correction false is not supported"},
      {R"({"optimizer": {"type": "Adam", "params": {"adam_w_mode": false}}})", "weight_decay: 1",
       "adam_w_mode"},
      {R"({"optimizer": {"type": "Lamb"}})", "", "'Lamb' is not supported; use AdamW"},
      {R"({"scheduler": {"type": "OneCycle"}})", "", "'OneCycle' is not supported"},
      {R"({"scheduler": {"type": "WarmupLR"}})", "lr_scheduler: cosine", "sets lr_scheduler to 'cosine'"},
      {R"({"scheduler": {"type": "WarmupLR"}})", "warmup_ratio: 0.1", "warmup_num_steps is '1000', but"},
      {R"({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "x"}}})", "", "one of log, linear"},
      {R"({"scheduler": {"type": "WarmupDecayLR"}})", "", "the default of scheduler.params.warmup_max_lr"},
      {R"({"scheduler": {"type": "WarmupCosineLR"}})", "", "total_num_steps is missing"},
      {R"({"scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 5}}})", "max_steps: 6",
       "sets max_steps to '6'"},
      {R"({"train_batch_size": 9})", "micro_batch_size: 2", "not a multiple of micro_batch_size 2"},
      {R"({"train_batch_size": [9]})", "", "train_batch_size must be a whole number"},
      {R"({"amp": {"enabled": true}})", "", "amp.enabled is not supported"},
      {R"({"bf16": true})", "", "bf16 must be an object"},
      {R"({"zero_optimization": {"overlap_comm": "banana"}})", "", "overlap_comm must be true or false"},
      {R"({"zero_optimization": {"sub_group_size": [1]}})", "", "sub_group_size must be a number"},
      {R"({"tensorboard": "logs"})", "", "tensorboard must be a mapping"},
      {R"({"zero_optimization": {"zero_quantized_weights": true}})", "",
       "zero_quantized_weights is not supported"},
      {R"({"zero_optimization": {"stgae": 3}})", "", "'zero_optimization.stgae'; did you mean 'stage'?"},
      {R"({"bf16": {"enabled": true, "enabled": true}, "x": 1})", "", "ds.json: 'enabled' is set twice"},
      {"{\n/* a\n*/ 'b': 1}", "", "invalid JSON at line 3"},
      {"{\n} /* a", "", "invalid JSON at line 2"},
      {R"({"a\)", "", "ends before it is complete"},
      {"[]", "", "expected a JSON object"},
      {std::string(100'000, '['), "", "nested deeper"},
  }));
  const auto load_both = std::bind_front(load_with_deepspeed, json, keys, std::vector<Override>{});
  CHECK_THAT(refusal_of(load_both), ContainsSubstring(message));
}

template <class Target>
bool accepts(std::string_view key, const char* yaml) {
  Target target;
  try {
    apply_key(target, {std::string(key), YAML::Load(yaml)});
  } catch (const InputError&) {
    return false;
  }
  return true;
}

template <class Target>
void check_type(std::string_view key, ValueType type) {
  CAPTURE(key);
  const bool is_flag = type == ValueType::flag || type == ValueType::flag_or_auto;
  if (type != ValueType::text && type != ValueType::list) CHECK(!accepts<Target>(key, "banana"));
  if (type != ValueType::list) CHECK(!accepts<Target>(key, "[banana]"));
  if (type != ValueType::mapping) CHECK(!accepts<Target>(key, "{banana: 1}"));
  if (type == ValueType::integer || is_flag) CHECK(!accepts<Target>(key, "2.5"));
  if (type == ValueType::integer) CHECK(accepts<Target>(key, "2"));
  if (type == ValueType::number) CHECK((accepts<Target>(key, "0.5") || accepts<Target>(key, "1.5")));
  if (type == ValueType::flag_or_auto) CHECK(accepts<Target>(key, "auto"));
  if (is_flag) CHECK((accepts<Target>(key, "true") || accepts<Target>(key, "false")));
  CHECK(accepts<Target>(key, "null"));
}

TEST_CASE("every key checks its type, even if it is ignored", "[config]") {
  for (const auto& key : config_keys()) check_type<Config>(key.name, key.type);
  for (const auto& key : dataset_keys()) check_type<DatasetEntry>(key.name, key.type);
  for (const AxolotlKey& key : axolotl_keys()) {
    if (key.type != ValueType::any) check_type<Config>(key.name, key.type);
  }
}

TEST_CASE("no key is listed twice", "[config]") {
  std::vector<std::string_view> names = known_key_names();
  std::ranges::sort(names);
  CHECK(std::ranges::adjacent_find(names) == names.end());
}

TEST_CASE("flags are read as axolotl reads them", "[config]") {
  for (const char* word : {"true", "True", "yes", "on", "y", "t", "1", "'1'", "1.0", "auto"}) {
    CHECK(load(minimal + "tf32: " + word).hardware.tf32);
  }
  for (const char* word : {"false", "FALSE", "no", "off", "n", "f", "0", ""}) {
    CHECK(!load(minimal + "tf32: " + word).hardware.tf32);
  }
  CHECK(load(minimal + "chat_template_kwargs: {a: 1, b: y, c: no}").data.chat_template_kwargs ==
        R"({"a":1,"b":"y","c":false})");
}

TEST_CASE("ignored keys accept the values that axolotl accepts", "[config]") {
  const Config config =
      load(minimal +
               "torch_compile: auto\nlocal_rank: -1\ndataloader_num_workers: '4'\n"
               "gpu_memory_limit: 20GiB\nmax_memory: {0: 10GiB, cpu: 100}\ndevice_map: {'': 0}\n"
               "wandb_log_model: 'false'\nload_in_8bit: n\npeft_init_lora_weights: yes\n",
           {{"gradient_checkpointing_kwargs", "{use_reentrant: false}"}});
  CHECK_THAT(config.notices.at(0),
             ContainsSubstring("gradient_checkpointing_kwargs, torch_compile, local_rank"));
  CHECK_NOTHROW(load_with_deepspeed(R"({"steps_per_print": "inf", "tensorboard": {"enabled": true},
      "zero_optimization": {"overlap_comm": "true", "sub_group_size": 1e9, "reduce_bucket_size": "auto"}})"));
}

TEST_CASE("every unsupported key is listed, however many there are", "[config]") {
  const ScratchFolder folder;
  std::istringstream names(
      "mora fp8 gptq qat rl diffusion relora use_ray use_pose use_eaft ebft reward_model peft_use_dora "
      "lr_groups lisa_n_layers num_labels orpo_alpha rl_beta trainer_cls peft embedding_lr "
      "tensor_parallel_size");
  std::vector<std::string> keys{std::istream_iterator<std::string>(names), {}};
  std::string text;
  for (const std::string& key : keys) text += key + ": 2\n";
  const std::string message = refusal_of([&] { load_config(folder.write("train.cfg", text), {}); });
  for (const std::string& key : keys) {
    CHECK_THAT(message, ContainsSubstring(": " + key + " is not supported"));
  }
}

TEST_CASE("merge keys fill a mapping, and its own keys win", "[config]") {
  const Config config = load(
      "x-unused: &unused {seed: 9}\n"
      "defaults: &defaults {seed: 1, max_steps: 2, sequence_len: 30}\n"
      "x-more: {short: &short {<<: *defaults, sequence_len: &length 20}}\n"
      "seed: 5\n<<: [*short, *defaults]\nmicro_batch_size: *length\n" +
      minimal);
  CHECK(config.seed == 5);
  CHECK(config.batch.max_steps == 2);
  CHECK(config.data.sequence_len == 20);
  CHECK(config.batch.micro_batch_size == 20);
}

TEST_CASE("an anchor hides no mistake", "[config]") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"warmup_step: &n 5\nmax_steps: *n", "did you mean 'warmup_steps'"},
      {"lisa_n_layers: &n 5\nmax_steps: *n", "lisa_n_layers is not supported"},
      {"defaults: &unused {seed: 1}", "unknown key 'defaults'"},
      {"x-a: &a\n  seed: many\n<<: *a", "train.cfg:6: seed must be"},
      {"x-a: &a {seed: 1, seed: 2}\n<<: *a", "'seed' is set twice"},
      {"x-a: &a {seed: 1}\n'<<': *a", "unknown key '<<'"},
      {"x-a: &a 1\n<<: *a", "train.cfg:6: '<<' needs a mapping"},
      {"x-a: &a\n  seed:\u00a01\n  max_steps: 2", "train.cfg:6: a non-breaking space"},
      {"<<: *nowhere", "train.cfg:5: invalid YAML"},
      {"x-a: &a {<<: *a}", "inside its own anchor"},
      {"eot_tokens: &a [[*a]]", "inside its own anchor"},
  }));
  const std::string config = minimal + text;
  CHECK_THAT(refusal_of([&] { load(config); }), ContainsSubstring(message));
}

TEST_CASE("aliases that expand without bounds are refused", "[config]") {
  const auto refusal = [](std::string_view value, int levels) {
    std::string text = minimal + "x-0: &a0 {seed: 1}\n";
    for (int level = 1; level <= levels; ++level) {
      text += fmt::format("x-{0}: &a{0} {1}\n", level, fmt::format(fmt::runtime(value), level - 1));
    }
    return refusal_of([&] { load(text); });
  };
  CHECK_THAT(refusal("[*a{0}, *a{0}]", 80), ContainsSubstring("aliases expand to more than"));
  CHECK_THAT(refusal("{{<<: [*a{0}, *a{0}]}}", 80), ContainsSubstring("aliases expand to more than"));
  CHECK_THAT(refusal("[*a{0}]", 5000), ContainsSubstring("aliases nest deeper"));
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
