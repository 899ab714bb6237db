#include "runtime/config/config_keys.h"

#include <fmt/ranges.h>

#include <array>
#include <cmath>
#include <ranges>
#include <set>

#include "core/json.h"
#include "core/text.h"
#include "core/text_file.h"
#include "data/chat/templates.h"
#include "runtime/config/axolotl_keys.h"
#include "runtime/config/config_checks.h"
#include "runtime/config/dataset_types.h"
#include "runtime/config/evaluation_keys.h"
#include "runtime/config/token_keys.h"

namespace zrun {
namespace {
namespace table {

using enum ValueType;
using enum OnResume;
using Value = const ConfigValue&;
using fmt::to_string;

constexpr int64_t max_batch = int64_t{1} << 24;
constexpr int64_t max_count = 1'000'000'000'000;
constexpr int64_t max_seed = (int64_t{1} << 53) - 1;
constexpr int64_t max_threads = 1024;
constexpr int64_t max_lora_rank = 4096;

std::optional<double> interval(Value value) {
  const double steps = value.count_or_fraction();
  return steps > 0 ? std::optional(steps) : std::nullopt;
}

// As in transformers, 0 and -1 mean no limit.
std::optional<int64_t> limit(Value value) {
  const int64_t count = value.integer(-1, max_count);
  return count > 0 ? std::optional(count) : std::nullopt;
}

std::string as_json_object(Value value) {
  std::vector<std::string> members;
  for (const auto& [name, member] : value.members()) {
    members.push_back(Json(name).dump(-1, ' ', false, Json::error_handler_t::replace) + ":" +
                      member.scalar_as_json());
  }
  return fmt::format("{{{}}}", fmt::join(members, ","));
}

void read_target_modules(Config& config, Value value) {
  config.adapter.target_modules = value.texts_unless_off();
  config.adapter.targets_linear |= std::erase(config.adapter.target_modules, "all-linear") > 0;
}

void read_adapter(Config& config, Value value) {
  config.adapter.enabled = !value.is_off();
  config.adapter.is_qlora =
      !value.is_off() && value.choice<bool>({{"lora", false}, {"qlora", true}}, {"llama-adapter"});
}

void read_bnb_options(Config& config, Value value) {
  for (const auto& [name, option] : value.members()) {
    if (name == "bnb_4bit_use_double_quant") {
      config.adapter.double_quantization = option.flag();
    } else if (name == "llm_int8_skip_modules") {
      config.adapter.unquantized_modules = option.texts_unless_off();
    } else if (name == "bnb_4bit_quant_type") {
      option.choice<bool>({{"nf4", true}}, {"fp4"});
    } else if (!is_among(name, {"bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "llm_int8_threshold",
                                "llm_int8_has_fp16_weight"})) {
      throw UnsupportedKey(option.key());
    }
  }
}

std::string record_quantization(const Config& config) {
  const std::optional<DType> type = config.adapter.quantized_type();
  if (!type) return "";
  const std::vector<std::string>& skipped = config.adapter.unquantized_modules;
  return fmt::format("{}{}{}", type_name(*type), skipped.empty() ? "" : " but for ", fmt::join(skipped, " "));
}

void read_token_rows(Config& config, Value value) {
  const auto add = [&](const std::string& module, Value list) {
    if (!list.node().IsSequence()) list.reject("a list of token ids");
    std::vector<int64_t> ids;
    for (const YAML::Node& id : list.node()) ids.push_back(ConfigValue(list.key(), id).integer(0, max_count));
    if (std::set(ids.begin(), ids.end()).size() != ids.size()) {
      list.reject("a list of token ids that all differ");
    }
    if (!ids.empty()) config.adapter.token_rows[module] = std::move(ids);
  };
  if (value.is_off()) return;
  if (!value.node().IsMap()) return add("", value);
  for (const auto& [module, list] : value.members()) add(module, list);
}

std::string record_tile_count(const Config& config) {
  const ModelSection& model = config.model;
  return model.is_tiled() && model.tiled_mlp_num_shards > 0 ? to_string(model.tiled_mlp_num_shards) : "";
}

std::string record_neftune(const Config& config) {
  const ModelSection& model = config.model;
  return model.neftune_noise_alpha == 0
             ? ""
             : fmt::format("{} at length {}", model.neftune_noise_alpha, model.neftune_length);
}

void read_template_name(TemplateChoice& choice, Value value) {
  if (value.is_off()) return;
  choice.name = to_lower_ascii(trim(value.text()));
  if (is_among(choice.name, {"tokenizer_default", "jinja"}) || is_template_name(choice.name)) return;
  throw InputError(
      "chat_template {} is not supported; use tokenizer_default for the model's own, jinja with "
      "chat_template_jinja, or one of {}",
      in_quotes(value.text()), fmt::join(template_names(), ", "));
}

void read_template_jinja(TemplateChoice& choice, Value value) {
  if (value.is_off()) return;
  const bool is_inline =
      value.text().find("{{") != std::string::npos || value.text().find("{%") != std::string::npos;
  choice.jinja =
      is_inline ? TemplateText{value.text(), value.key()}
                : TemplateText{read_text_file(value.path(), max_template_file_bytes), value.path().string()};
}

void read_optimizer(Config& config, Value value) {
  config.sharding.names_8bit_optimizer = value.choice<bool>({{"adamw_torch", false},
                                                             {"adamw_torch_fused", false},
                                                             {"adamw_apex_fused", false},
                                                             {"adamw_8bit", true},
                                                             {"adamw_bnb_8bit", true},
                                                             {"adamw_torch_8bit", true},
                                                             {"adamw_torch_4bit", true},
                                                             {"paged_adamw_8bit", true},
                                                             {"paged_adamw_32bit", false}},
                                                            {"adafactor", "sgd", "muon"});
  if (value.is("adamw_torch_4bit")) {
    config.notices.emplace_back("adamw_torch_4bit runs as adamw_torch_8bit, whose state is twice as large");
  }
  if (value.is("paged_adamw_32bit") && !config.sharding.optimizer_state) {
    config.sharding.optimizer_state = DType::f32;
  }
}

const std::initializer_list<std::pair<std::string_view, ScheduleKind>> schedulers{
    {"cosine", ScheduleKind::cosine},
    {"linear", ScheduleKind::linear},
    {"constant", ScheduleKind::constant},
    {"constant_with_warmup", ScheduleKind::constant_with_warmup},
    {"cosine_with_min_lr", ScheduleKind::cosine_with_min_lr},
    {"warmup_stable_decay", ScheduleKind::warmup_stable_decay}};

void read_scheduler(Config& config, Value value) {
  config.optimizer.lr_scheduler =
      value.choice(schedulers, {"cosine_with_restarts", "polynomial", "inverse_sqrt", "one_cycle", "rex"});
}

// For keys that only the later steps of load_config act on.
void require_flag(Config& /*config*/, Value value) { value.is_on(); }
void require_mapping(Config& /*config*/, Value value) { value.members(); }
void require_ratio(Config& /*config*/, Value value) {
  if (!value.is_off()) value.ratio();
}

template <std::string TrackingSection::* member>
void read_tracker_text(Config& config, Value value) {
  config.tracking.*member = value.is_off() ? "" : value.text();
}

void read_wandb_mode(Config& config, Value value) {
  if (value.is("")) return;
  config.tracking.wandb_mode = value.choice<const char*>(
      {{"online", "online"}, {"offline", "offline"}, {"dryrun", "offline"}, {"disabled", "disabled"}});
}

std::string record_packing(const Config& config) {
  const DataSection& data = config.data;
  if (!data.sample_packing) return "false";
  return fmt::format("{} {} {}", data.sequence_len, data.packing.most_samples, data.packing.group_samples);
}

void require_kernel_plugins(Config& /*config*/, Value value) {
  for (const std::string& plugin : value.texts_unless_off()) {
    const std::string name = plugin.substr(plugin.rfind('.') + 1);
    if (is_among(name, {"LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin", "SwanLabPlugin"})) continue;
    if (name == "LMEvalPlugin") {
      throw UnsupportedKey("the plugin " + in_quotes(plugin), "run lm_eval on output_dir after training");
    }
    throw UnsupportedKey("the plugin " + in_quotes(plugin));
  }
}

// Checkpoints from before group_by_length recorded only the flag, so they too notice that key.
std::string record_order(const Config& config) {
  return to_string(config.data.shuffle_merged_datasets) +
         (config.data.group_by_length ? " with group_by_length" : "");
}

std::vector<Split> splits_of(Value value) {
  if (value.is_off() || value.is("train")) return {Split{}};
  const std::optional<std::vector<Split>> splits = parse_splits(value.text());
  if (!splits) value.reject("a name, or a slice such as train[:250] or train[10%:20%]");
  return *splits;
}

void read_roles(DatasetEntry& entry, Value value) {
  for (const auto& [role, names] : value.members()) {
    for (const std::string& name : names.texts()) entry.source.chat.roles[name] = role;
  }
}

TrainedEnds trained_ends(Value value) {
  using enum TrainedEnds;
  if (value.is_off()) return value.is("") ? turn : none;
  return value.choice<TrainedEnds>({{"turn", turn}, {"last", last}, {"all", all}, {"none", none}});
}

// Each key has its name, type and reader; then its default and description for the manual, and its resume
// rule.
// clang-format off
constexpr auto model_keys = std::to_array<Key<Config>>({
  {"base_model", text, [](Config& c, Value v) { c.model.base_model = v.path(); },
   "required", "A Hugging Face model folder, or `ORG/NAME` [on the Hub](hub.md#base_model)", new_run},
  {"reinit_weights", flag, [](Config& c, Value v) { c.model.reinit_weights = v.flag(); },
   "`false`", "Train from random weights", new_run},
  {"bf16", flag_or_auto, [](Config& c, Value v) { c.model.bf16 = v.flag_or_auto(); },
   "`true`", "Use bf16 weights and activations; `false` means fp32",
   {new_run, [](const Config& c) { return to_string(c.model.bf16); }}},
  {"fp16", flag, require_flag, "`false`", "Each selects bf16, even beside `bf16: false`", new_run},
  {"float16", flag, require_flag, "", "", new_run},
  {"bfloat16", flag, require_flag, "", "", new_run},
  {"gradient_checkpointing", flag,
   [](Config& c, Value v) { c.model.gradient_checkpointing = v.is("offload") || v.is("offload_disk") || v.flag(); },
   "`false`", "Recompute activations from each layer's input. `offload` also sets `activation_offloading`", allowed},
  {"activation_offloading", flag,
   [](Config& c, Value v) {
     c.model.activation_offloading = v.is("legacy") || v.is("disk") || v.is("hidden_states") || v.is_on();
   },
   "`false`", "Keep the layers' inputs in host memory", allowed},
  {"layer_offloading", flag, [](Config& c, Value v) { c.model.layer_offloading = v.is_on(); },
   "`false`", "Keep frozen weights in host memory, and copy them in a layer at a time", allowed},
  {"tiled_mlp", flag, [](Config& c, Value v) { c.model.tiled_mlp = v.is_on(); },
   "`false`", "Compute the MLP and other token-wise work [in tiles](memory.md#long-sequences), for long samples",
   {warns, [](const Config& c) { return std::string(c.model.is_tiled() ? "true" : ""); }}},
  {"tiled_mlp_num_shards", integer, [](Config& c, Value v) { c.model.tiled_mlp_num_shards = v.is_off() ? 0 : v.integer(1, max_batch); },
   "by device", "The least number of tiles in a micro-batch", {warns, record_tile_count}},
  {"unfrozen_parameters", list, [](Config& c, Value v) { c.model.unfrozen_parameters = v.texts_unless_off(); },
   "all", "[Patterns](finetuning.md#training-part-of-a-model) for the tensors to train",
   {new_run, [](const Config& c) { return to_string(fmt::join(c.model.unfrozen_parameters, " ")); }}},
  {"neftune_noise_alpha", number, [](Config& c, Value v) { c.model.neftune_noise_alpha = v.is_off() ? 0 : v.positive(); },
   "0", "NEFTune's noise on the embeddings. As in axolotl, packing or `pad_to_sequence_len` lowers it", {new_run, record_neftune}},
});

constexpr auto lora_keys = std::to_array<Key<Config>>({
  {"adapter", text, read_adapter, "none", "`lora` trains [an adapter](finetuning.md), and `qlora` also implies `load_in_4bit`", stops},
  {"load_in_4bit", flag, [](Config& c, Value v) { c.adapter.load_in_4bit = v.is_on(); },
   "`false`", "[Quantize](finetuning.md#qlora) the frozen linear layers to NF4 or int8", {new_run, record_quantization}},
  {"load_in_8bit", flag, [](Config& c, Value v) { c.adapter.load_in_8bit = v.is_on(); }, "", "", new_run},
  {"bnb_config_kwargs", mapping, read_bnb_options,
   "none", "`bnb_4bit_use_double_quant` and `llm_int8_skip_modules`", new_run},
  {"lora_r", integer, [](Config& c, Value v) { if (!v.is_off()) c.adapter.rank = v.integer(1, max_lora_rank); },
   "required", "The adapter's rank and alpha", stops},
  {"lora_alpha", number, [](Config& c, Value v) { if (!v.is_off()) c.adapter.alpha = v.positive(); }, "", "", stops},
  {"lora_target_linear", flag, [](Config& c, Value v) { c.adapter.targets_linear |= v.is_on(); },
   "`false`", "Adapt every linear layer except the head", stops},
  {"lora_target_modules", list, read_target_modules,
   "none", "Names such as `q_proj` or `embed_tokens`, or regular expressions for whole names. Each must match", stops},
  {"lora_modules_to_save", list, [](Config& c, Value v) { c.adapter.modules_to_save = v.texts_unless_off(); },
   "none", "Modules to train in full, and save with the adapter", stops},
  {"peft_trainable_token_indices", any, read_token_rows,
   "none", "Token ids whose embedding rows are trained, or such lists under `embed_tokens` and `lm_head`", stops},
  {"lora_dropout", number, [](Config& c, Value v) { c.adapter.dropout = v.is_off() ? 0 : v.fraction(); },
   "0", "Input dropout, in steps of 2^-16", new_run},
  {"loraplus_lr_ratio", number, [](Config& c, Value v) { if (!v.is_off()) c.adapter.plus_ratio = v.positive(); },
   "none", "B's learning rate as a multiple of A's. The log shows A's. Disables weight decay", new_run},
  {"peft_use_rslora", flag, [](Config& c, Value v) { c.adapter.rank_stabilized = v.flag(); },
   "`false`", "Scale by `alpha/sqrt(rank)`", stops},
  {"lora_model_dir", text, [](Config& c, Value v) { if (!v.is_off()) c.adapter.model_dir = v.path(); },
   "none", "An adapter to continue training or to merge", new_run},
  {"allow_other_base", flag, [](Config& c, Value v) { c.adapter.allow_other_base = v.flag(); },
   "`false`", "Accept an adapter trained on other base weights", allowed},
});

constexpr auto data_keys = std::to_array<Key<Config>>({
  // config_file.cpp reads the entries, so that each error has its own line number.
  {"datasets", list, [](Config& /*c*/, Value v) {
     if (!v.node().IsSequence()) v.reject("a list of entries such as '- path: data.jsonl'");
   }, "required", "A list of [datasets](data.md)", new_run},
  {"pretraining_dataset", list, [](Config& c, Value v) {
     if (v.node().IsMap()) v.reject("a path, or a list of entries such as '- path: ORG/NAME'");
     c.data.streaming |= !v.is_off();
   }, "none", "Instead of `datasets`: text that is [streamed](data-files.md#streaming)", new_run},
  {"streaming", flag, [](Config& c, Value v) { c.data.streaming |= v.is_on(); },
   "`false`", "Stream `datasets` in the same way", new_run},
  {"streaming_shard_size", text, [](Config& c, Value v) { c.data.streaming_shard_size = v.bytes(); },
   "`64MiB`", "Smaller streamed files are read and shuffled together", new_run},
  {"sequence_len", integer, [](Config& c, Value v) { c.data.sequence_len = v.integer(2, max_batch); },
   "512", "Maximum tokens per sample", new_run},
  {"excess_length_strategy", text, [](Config& c, Value v) {
     using enum ExcessLength;
     c.data.excess_length_strategy = v.choice<ExcessLength>({{"drop", drop}, {"truncate", truncate}, {"raise", raise}});
   }, "`drop`", "[`drop`](data.md#what-is-dropped), `truncate` or `raise` on longer samples", new_run},
  {"val_set_size", number, [](Config& c, Value v) { c.data.val_set_size = v.count_or_fraction(); },
   "0", "Samples held out for evaluation: a count or a fraction", new_run},
  {"shuffle_merged_datasets", flag, [](Config& c, Value v) { c.data.shuffle_merged_datasets = v.flag(); },
   "`true`", "`false` keeps file order and holds out the last samples",
   {new_run, record_order}},
  {"group_by_length", flag, [](Config& c, Value v) { c.data.group_by_length = v.is_on(); },
   "`false`", "Give each step [samples of similar length](data.md#grouping-by-length)", new_run},
  {"seed", integer, [](Config& c, Value v) { c.seed = v.integer(0, max_seed); },
   "42", "Seeds all randomness", {new_run, [](const Config& c) { return to_string(c.seed); }}},
  {"dataset_prepared_path", text, [](Config& c, Value v) { c.data.dataset_prepared_path = v.path(); },
   "`last_run_prepared`", "The token cache's folder", allowed},
  {"sample_packing", flag, [](Config& c, Value v) { c.data.sample_packing = v.is_on(); },
   "`false`", "[Fill micro-batches](data.md#packing) with whole samples", {new_run, record_packing}},
  {"sample_packing_bin_size", integer,
   [](Config& c, Value v) { c.data.packing.most_samples = v.integer(1, max_batch); },
   "200", "Maximum samples per pack", new_run},
  {"sample_packing_group_size", integer,
   [](Config& c, Value v) { c.data.packing.group_samples = v.integer(1, max_count); },
   "100000", "Samples considered together for packing", new_run},
  {"chat_template", text, [](Config& c, Value v) { read_template_name(c.data.chat_template, v); },
   "`tokenizer_default`", "Or `jinja`, or [a name](chats.md#named-templates) such as `chatml` or `qwen3`", new_run},
  {"default_system_message", text, [](Config& c, Value v) { c.data.default_system_message = v.is("") ? "" : v.text(); },
   "none", "The system message of chats that have none", new_run},
  {"chat_template_jinja", text, [](Config& c, Value v) { read_template_jinja(c.data.chat_template, v); },
   "none", "A Jinja template, or its path", new_run},
  {"chat_template_kwargs", mapping,
   [](Config& c, Value v) { if (!v.is_off()) c.data.chat_template_kwargs = as_json_object(v); },
   "none", "Template variables, such as `enable_thinking`", new_run},
  {"eot_tokens", list, [](Config& c, Value v) { c.data.eot_tokens = v.texts_unless_off(); },
   "none", "Additional [end-of-turn tokens](chats.md#the-end-of-a-turn), saved in `generation_config.json`", new_run},
  {"special_tokens", mapping, read_special_tokens,
   "none", "Sets `bos_token`, `eos_token`, `pad_token`, `unk_token` or the list `additional_special_tokens`, "
   "and adds those that are new", new_run},
  {"tokens", list, read_tokens, "none", "[Tokens to add](tokenizers.md#adding-tokens)", {new_run, record_tokens}},
  {"added_tokens_overrides", mapping, read_token_overrides,
   "none", "New texts for reserved tokens, by id", {new_run, record_token_overrides}},
  {"resize_token_embeddings_to_32x", flag, [](Config& c, Value v) { c.vocabulary.rounds_to_32 = v.is_on(); },
   "`false`", "Round the tokenizer's size up to a multiple of 32 for [the embedding](tokenizers.md#resizing)", new_run},
  {"mean_resizing_embeddings", flag, [](Config& c, Value v) { c.vocabulary.mean_resizing = v.flag(); },
   "`true`", "New rows start at the mean of the others; `false` draws them at random", new_run},
  {"shrink_embeddings", flag, [](Config& c, Value v) { c.vocabulary.shrinks = v.is_on(); },
   "`false`", "Drop the rows beyond the tokenizer's size", new_run},
  {"train_on_inputs", flag, [](Config& c, Value v) { c.data.train_on_inputs = v.is_on(); },
   "`false`", "Also train on prompts and other roles' turns", new_run},
});

constexpr auto entry_keys = std::to_array<Key<DatasetEntry>>({
  {"path", text, [](DatasetEntry& d, Value v) { d.source.path = v.path().string(); },
   "required", "A file, glob, folder, or `ORG/NAME` on the Hub", new_run},
  {"type", text, read_dataset_type,
   "pre-tokenized", "[A type](data.md#types) such as `chat_template`, `alpaca` or `completion`, or a format", new_run},
  {"prompt_style", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.pending.prompt_style = to_lower_ascii(v.text()); },
   "the type's", "[`instruct`, `chat`, `chatml` or `phi`](data.md#instructions)", new_run},
  {"split", text, [](DatasetEntry& d, Value v) { d.splits = splits_of(v); d.pending.names_split = !v.is_off(); },
   "`train`", "A name, a slice such as `train[:250]`, or their sum", new_run},
  {"train_on_split", text, [](DatasetEntry& d, Value v) { d.pending.train_on_split = splits_of(v); }, "", "", new_run},
  {"shards", integer, [](DatasetEntry& d, Value v) { d.source.shard.count = limit(v).value_or(1); },
   "1", "Deal the rows into equal parts by `seed`, and keep the part `shards_idx`", new_run},
  {"shards_idx", integer, [](DatasetEntry& d, Value v) { d.source.shard.index = v.integer(0, max_count); }, "0", "", new_run},
  {"name", list, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.subsets = v.texts(); },
   "none", "The dataset's subset, or a list of them", new_run},
  {"revision", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.source.revision = v.text(); },
   "`main`", "A branch, tag or commit", new_run},
  {"data_files", list, [](DatasetEntry& d, Value v) { d.source.data_files = v.texts_unless_off(); },
   "[detected](data-files.md#folders-and-repositories)", "Globs inside `path`, or on disk with `path: json`", new_run},
  {"ds_type", text, [](DatasetEntry& d, Value v) {
     d.source.format = v.choice<FileFormat>({{"json", FileFormat::json}, {"parquet", FileFormat::parquet},
         {"text", FileFormat::text}, {"arrow", FileFormat::arrow}, {"csv", FileFormat::csv}});
   }, "[detected](data-files.md#formats)", "`json`, `csv`, `parquet`, `arrow` or `text`", new_run},
  {"allow_dropped", list, [](DatasetEntry& d, Value v) {
     for (const std::string& name : v.texts_unless_off()) d.source.allow_dropped.insert(name);
   }, "none", "Roles, fields, content types or `rows` that [may be dropped](data.md#what-is-dropped)", new_run},
  {"field", text,
   [](DatasetEntry& d, Value v) { d.source.text_field = v.text(); }, "`text`", "The text column", new_run},
  {"text_column", text, [](DatasetEntry& d, Value v) { d.source.text_field = v.text(); }, "", "", new_run},
  {"field_prompt", text, [](DatasetEntry& d, Value v) { d.source.prompt_field = v.text(); d.pending.names_pair = true; },
   "`prompt`", "The columns of [prompts and completions](data.md#types)", new_run},
  {"field_completion", text,
   [](DatasetEntry& d, Value v) { d.source.completion_field = v.text(); d.pending.names_pair = true; },
   "`completion`", "", new_run},
  {"conversation", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.pending.conversation = to_lower_ascii(v.text()); },
   "none", "The template of [`type: sharegpt`](chats.md#dialects), or the style of `alpaca_chat`", new_run},
  {"chat_template", text, [](DatasetEntry& d, Value v) { read_template_name(d.chat_template, v); },
   "top-level", "This dataset's template. `tokenizer_default` means the top-level one", new_run},
  {"chat_template_jinja", text, [](DatasetEntry& d, Value v) { read_template_jinja(d.chat_template, v); },
   "", "", new_run},
  {"field_messages", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.source.chat.messages_field = v.text(); },
   "[detected](chats.md#dialects)", "The message and tool columns", new_run},
  {"field_tools", text, [](DatasetEntry& d, Value v) { d.source.chat.tools_field = v.text(); }, "", "", new_run},
  {"message_field_role", text, [](DatasetEntry& d, Value v) { d.source.chat.message_keys["role"] = v.text(); },
   "`role`", "A message's field names", new_run},
  {"message_field_content", text, [](DatasetEntry& d, Value v) { d.source.chat.message_keys["content"] = v.text(); },
   "`content`", "", new_run},
  {"message_property_mappings", mapping, [](DatasetEntry& d, Value v) {
     for (const auto& [property, field] : v.members()) d.source.chat.message_keys[property] = field.text();
   }, "none", "Field names as a mapping, such as `{role: speaker}`", new_run},
  {"roles", mapping, read_roles, "none", "Role aliases, as in `{user: [customer]}`", new_run},
  {"field_human", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.source.chat.roles[v.text()] = "user"; },
   "none", "An alias for the user, and one for the assistant", new_run},
  {"field_model", text, [](DatasetEntry& d, Value v) { if (!v.is_off()) d.source.chat.roles[v.text()] = "assistant"; },
   "", "", new_run},
  {"field_thinking", text, [](DatasetEntry& d, Value v) { d.pending.field_thinking = v.text(); },
   "[detected](chats.md#dialects)", "The key of the reasoning in the data, and in the template", new_run},
  {"template_thinking_key", text, [](DatasetEntry& d, Value v) { d.pending.template_thinking_key = v.text(); },
   "", "", new_run},
  {"split_thinking", flag, [](DatasetEntry& d, Value v) { d.pending.split_thinking = v.is_on(); },
   "`false`", "Move [tagged reasoning](chats.md#dialects) out of an answer's text", new_run},
  {"roles_to_train", list, [](DatasetEntry& d, Value v) { d.source.chat.roles_to_train = v.texts(); },
   "`[assistant]`", "Roles to train on; `[]` means none", new_run},
  {"message_field_training", text,
   [](DatasetEntry& d, Value v) { if (!v.is_off()) d.source.chat.training_field = v.text(); },
   "none", "A per-message flag that overrides `roles_to_train`", new_run},
  {"train_on_eos", text, [](DatasetEntry& d, Value v) { d.source.chat.train_on_eos = trained_ends(v); },
   "`turn`", "Train the EOS of each trained `turn`, the `last` one, `all` or `none`", new_run},
  {"train_on_eot", text, [](DatasetEntry& d, Value v) { d.source.chat.train_on_eot = trained_ends(v); },
   "`train_on_eos`", "The same for `eot_tokens`", new_run},
  {"drop_system_message", flag, [](DatasetEntry& d, Value v) { d.source.chat.drops_system_message = v.flag(); },
   "`false`", "Drop the opening system message", new_run},
});

constexpr auto batch_keys = std::to_array<Key<Config>>({
  {"micro_batch_size", integer, [](Config& c, Value v) {
     c.batch.chooses_micro_batch_size = v.is("auto");
     if (!v.is("auto")) c.batch.micro_batch_size = v.integer(1, max_batch);
   }, "1", "Samples per forward pass, or [`auto`](memory.md#a-run-that-does-not-fit)",
   {warns, [](const Config& c) { return to_string(c.batch.micro_batch_size); }}},
  {"gradient_accumulation_steps", integer,
   [](Config& c, Value v) { c.batch.gradient_accumulation_steps = v.integer(1, mebi); },
   "1", "Micro-batches per rank and step", kept},
  {"global_batch_size", integer, [](Config& c, Value v) { c.batch.global_batch_size = v.integer(1, max_batch); },
   "see below", "Samples per step; overrides `gradient_accumulation_steps`", kept},
  {"num_epochs", number,
   [](Config& c, Value v) { c.batch.num_epochs = v.positive(); }, "1", "May be fractional", warns},
  {"max_steps", integer, [](Config& c, Value v) { c.batch.max_steps = limit(v); },
   "none", "Overrides `num_epochs`, repeating data as needed", warns},
});

constexpr auto optimizer_keys = std::to_array<Key<Config>>({
  {"optimizer", text, read_optimizer,
   "`adamw_torch`", "Or `adamw_torch_fused`, `adamw_apex_fused` or `paged_adamw_32bit` (fp32 state). `adamw_8bit`, "
   "`adamw_bnb_8bit`, `adamw_torch_8bit`, `adamw_torch_4bit` and `paged_adamw_8bit` select int8 state. "
   "Nothing is paged", warns},
  {"learning_rate", number, [](Config& c, Value v) { c.optimizer.learning_rate = v.non_negative(); },
   "required", "The peak learning rate",
   {new_run, [](const Config& c) { return to_string(c.optimizer.learning_rate); }}},
  {"lr_scheduler", text, read_scheduler,
   "`cosine`", "Or `linear`, `constant_with_warmup`, `constant` (no warm-up), `cosine_with_min_lr` or "
   "`warmup_stable_decay`", {new_run, record_schedule}},
  {"lr_scheduler_kwargs", mapping, require_mapping, "none", "The [scheduler's arguments](#schedules)", new_run},
  {"cosine_min_lr_ratio", number, require_ratio,
   "0", "Where `cosine` ends, as a fraction of `learning_rate`", new_run},
  {"cosine_constant_lr_ratio", number, require_ratio,
   "1", "The fraction of the run at which `cosine` reaches that minimum, and stays there", new_run},
  {"warmup_steps", integer, [](Config& c, Value v) { c.optimizer.warmup_steps = v.integer(0, max_count); },
   "3%, at most 100 steps", "Set one. Warm-up starts at 0. A ratio rounds down, and 1 step becomes 2", new_run},
  {"warmup_ratio", number, [](Config& c, Value v) { c.optimizer.warmup_ratio = v.fraction(); }, "", "", new_run},
  {"adam_beta1", number, [](Config& c, Value v) { c.optimizer.adamw.beta1 = v.fraction(); },
   "0.9", "As in PyTorch's AdamW", {new_run, [](const Config& c) { return to_string(c.optimizer.adamw.beta1); }}},
  {"adam_beta2", number, [](Config& c, Value v) { c.optimizer.adamw.beta2 = v.fraction(); },
   "0.999", "", {new_run, [](const Config& c) { return to_string(c.optimizer.adamw.beta2); }}},
  {"adam_epsilon", number, [](Config& c, Value v) {
     // A smaller value is zero in fp32, and the update of an unused weight would be 0 / 0.
     if (v.positive() < 1e-37) v.reject("1e-37 or more");
     c.optimizer.adamw.epsilon = v.positive();
   }, "1e-8", "", {new_run, [](const Config& c) { return to_string(c.optimizer.adamw.epsilon); }}},
  {"weight_decay", number, [](Config& c, Value v) { c.optimizer.adamw.weight_decay = v.non_negative(); },
   "0", "Skips norm weights and biases",
   {new_run, [](const Config& c) { return to_string(c.optimizer.adamw.weight_decay); }}},
  {"max_grad_norm", number, [](Config& c, Value v) { c.optimizer.adamw.max_grad_norm = v.non_negative(); },
   "1", "0 disables gradient clipping",
   {new_run, [](const Config& c) { return to_string(c.optimizer.adamw.max_grad_norm); }}},
  {"optimizer_state", text, [](Config& c, Value v) {
     c.sharding.optimizer_state = v.choice<DType>({{"bf16", DType::bf16}, {"fp32", DType::f32}, {"int8", DType::int8}});
   }, "the trained weights' type",
   "`fp32` (master weights), `bf16` (stochastic rounding) or [`int8`](memory.md#needing-less)",
   {warns, [](const Config& c) { return std::string(type_name(c.state_type())); }}},
  {"offload_optimizer", flag, [](Config& c, Value v) { c.sharding.offload_optimizer = v.is_on(); },
   "`false`", "Keep optimizer state in host memory", allowed},
  {"loss_watchdog_threshold", number,
   [](Config& c, Value v) { if (!v.is_off()) c.optimizer.loss_watchdog_threshold = v.positive(); },
   "none", "[Stop](running.md#a-run-that-diverges) when the loss stays above the threshold for `patience` steps",
   allowed},
  {"loss_watchdog_patience", integer,
   [](Config& c, Value v) { if (!v.is_off()) c.optimizer.loss_watchdog_patience = v.integer(1, max_count); },
   "3", "", allowed},
});

constexpr auto engine_keys = std::to_array<Key<Config>>({
  {"deepspeed", text, [](Config& c, Value v) {
     if (v.is_off()) return;
     if (!v.node().IsScalar() || v.is("true")) v.reject("the path of a ds_config.json");
     c.sharding.deepspeed = v.path();
   }, "none", "Path of a [`ds_config.json`](deepspeed-config.md)", allowed},
  {"fsdp", list, [](Config& /*c*/, Value v) { v.texts_unless_off(); },
   "none", "[Select a stage and offloading](from-axolotl.md#fsdp)", allowed},
  {"fsdp_config", mapping, require_mapping, "", "", allowed},
  {"dp_shard_size", integer, [](Config& /*c*/, Value v) { if (!v.is_off()) v.integer(1, mebi); }, "", "", allowed},
  {"zero_stage", integer, [](Config& c, Value v) { c.sharding.zero_stage = static_cast<int>(v.integer(0, 3)); },
   "2", "[0 to 3](memory.md#needing-less)",
   {allowed, [](const Config& c) { return to_string(c.sharding.zero_stage); }}},
  {"reduction", text, [](Config& c, Value v) {
     c.sharding.reduction = v.choice<Reduction>({{"ordered", Reduction::ordered}, {"native", Reduction::native}});
   }, "`ordered`", "`native` uses reduce-scatter in stages 2 and 3, so results depend on the rank count",
   {allowed, [](const Config& c) { return to_string(c.sharding.reduction == Reduction::ordered); }}},
  {"hybrid_sharding", flag, [](Config& c, Value v) { c.sharding.hybrid_sharding = v.is_on(); },
   "`false`", "In stage 3, keep a [copy of the weights on each host](clusters.md#many-hosts)", allowed},
  {"gradient_dtype", text, [](Config& c, Value v) {
     c.sharding.gradient_dtype = v.choice<DType>({{"fp32", DType::f32}, {"bf16", DType::bf16}});
   }, "`fp32`", "Accumulate gradients in `fp32` or `bf16`",
   {warns, [](const Config& c) { return std::string(type_name(c.sharding.gradient_dtype)); }}},
  {"memory", text, [](Config& c, Value v) { if (!v.is("auto")) c.hardware.memory = v.bytes(); },
   "free memory", "[Limit per rank](memory.md#a-run-that-does-not-fit), such as `80GiB`", allowed},
  {"device", text, [](Config& c, Value v) {
     using enum DeviceKind;
     using Choice = std::optional<DeviceKind>;
     c.hardware.device = v.is("cuda:0") ? cuda : v.choice<Choice>({{"auto", {}}, {"cpu", cpu}, {"cuda", cuda}});
   }, "`auto`", "Or `cuda` or `cpu`. `auto` prefers [GPUs](gpu.md)", allowed},
  {"tf32", flag_or_auto, [](Config& c, Value v) { c.hardware.tf32 = !v.is_off() && v.flag_or_auto(); },
   "`false`", "Use TF32 for fp32 matmuls on GPUs",
   {allowed, [](const Config& c) { return to_string(c.hardware.tf32); }}},
  {"ddp_timeout", integer,
   [](Config& c, Value v) { c.hardware.ddp_timeout = std::chrono::seconds(v.integer(1, gibi)); },
   "1800", "Seconds to wait for a collective or GPU", allowed},
  {"peer_timeout", number, [](Config& c, Value v) {
     if (v.positive() < 1 || v.positive() > gibi) v.reject("a number of seconds, 1 or more");
     c.hardware.peer_timeout = std::chrono::milliseconds(std::llround(1000 * v.positive()));
   }, "10", "Seconds until a silent rank [ends the job](clusters.md#when-a-rank-fails)", allowed},
  {"threads", integer, [](Config& c, Value v) { c.hardware.threads = static_cast<int>(v.integer(1, max_threads)); },
   "an equal share", "CPU threads per rank", allowed},
});

constexpr auto output_keys = std::to_array<Key<Config>>({
  {"output_dir", text, [](Config& c, Value v) { c.saving.output_dir = v.path(); },
   "`model-out`", "Receives the model and checkpoints", allowed},
  {"overwrite_output_dir", flag, [](Config& c, Value v) { c.saving.overwrite_output_dir = v.flag(); },
   "`false`", "[Replace](running.md#output) earlier results", allowed},
  {"resume_from_checkpoint", text, [](Config& c, Value v) {
     if (!v.is("false")) c.saving.resume_from_checkpoint = v.text().starts_with("hf://") ? Path(v.text()) : v.path();
   }, "none", "A zrun or [DeepSpeed](from-deepspeed.md) checkpoint, or [`hf://org/repo`](publishing.md)", allowed},
  {"auto_resume_from_checkpoints", flag, [](Config& c, Value v) { c.saving.auto_resume_from_checkpoints = v.flag(); },
   "`false`", "[Resume](running.md#resuming) from the newest intact checkpoint", allowed},
  {"save_strategy", text, [](Config& c, Value v) {
     using enum SaveStrategy;
     c.saving.save_strategy =
         v.is("false") ? never : v.choice<SaveStrategy>({{"no", never}, {"steps", steps}, {"epoch", epoch}, {"best", best}});
   }, "`epoch`", "Or `steps`, which `save_steps` implies, or [`best`](evaluating.md#the-best-model-and-early-stopping). "
   "`no` saves only the final model", allowed},
  {"save_steps", number,
   [](Config& c, Value v) { c.saving.save_steps = interval(v); }, "none", "Checkpoint interval", allowed},
  {"eval_steps", number, [](Config& c, Value v) { c.logging.eval_steps = interval(v); },
   "each epoch", "Evaluation interval. Evaluation also precedes step 1", allowed},
  {"logging_steps", number, [](Config& c, Value v) { c.logging.logging_steps = interval(v); },
   "0.5%, within 1-10 steps", "Logging interval", allowed},
  {"saves_per_epoch", integer, [](Config& c, Value v) { if (!v.is_off()) c.saving.saves_per_epoch = limit(v); },
   "none", "Derive the intervals from `num_epochs`", allowed},
  {"evals_per_epoch", integer, [](Config& c, Value v) { if (!v.is_off()) c.logging.evals_per_epoch = limit(v); },
   "", "", allowed},
  {"save_first_step", flag, [](Config& c, Value v) { c.saving.save_first_step = v.is_on(); },
   "`false`", "Also save after step 1", {allowed, [](const Config& c) { return to_string(c.saving.save_first_step); }}},
  {"max_unsaved_minutes", number,
   [](Config& c, Value v) { c.saving.max_unsaved_minutes = v.is_off() ? 0 : v.positive(); },
   "30", "[Rolling checkpoint](checkpoints.md#the-rolling-checkpoint) interval; 0 disables it", allowed},
  {"save_only_model", flag, [](Config& c, Value v) { c.saving.save_only_model = v.is_on(); },
   "`false`", "Never save optimizer state, so runs cannot resume",
   {allowed, [](const Config& c) { return to_string(c.saving.save_only_model); }}},
  {"save_total_limit", integer, [](Config& c, Value v) { c.saving.save_total_limit = limit(v); },
   "none", "Checkpoints to keep", allowed},
  {"save_from_copy", flag, [](Config& c, Value v) { c.saving.save_from_copy = v.flag(); },
   "`false`", "[Save](checkpoints.md#writing) from a copy in host memory", allowed},
  {"final_save_timeout", integer,
   [](Config& c, Value v) { c.saving.final_save_timeout = std::chrono::seconds(v.integer(0, gibi)); },
   "3600", "Seconds a finished run retries a failing [disk](checkpoints.md#a-full-or-failing-disk) or "
   "[Hub](publishing.md#when-uploads-fail)", allowed},
  {"use_tensorboard", flag, [](Config& c, Value v) { c.logging.use_tensorboard = v.is_on(); },
   "`false`", "Write [TensorBoard events, or a trace](running.md#watching-a-run)", allowed},
  {"profile", flag, [](Config& c, Value v) { c.logging.profile = v.flag(); },
   "", "", {allowed, [](const Config& c) { return to_string(c.logging.profile); }}},
  {"hub_model_id", text, [](Config& c, Value v) { c.publishing.hub_model_id = v.is_off() ? "" : v.text(); },
   "none", "[Publish](publishing.md) to this `org/repo`", allowed},
  {"hub_private_repo", flag, [](Config& c, Value v) { c.publishing.hub_private_repo = v.flag(); },
   "none", "New repositories are private unless `false`. `true` refuses public ones", allowed},
  {"hub_strategy", text, [](Config& c, Value v) {
     using enum HubStrategy;
     c.publishing.hub_strategy = v.choice<HubStrategy>({{"all_checkpoints", all_checkpoints},
         {"checkpoint", checkpoint}, {"every_save", every_save}, {"end", end}});
   }, "none", "[Upload](publishing.md#what-is-uploaded) `all_checkpoints`, `checkpoint`, `every_save` or `end`",
   allowed},
  {"hub_overwrite", flag, [](Config& c, Value v) { c.publishing.hub_overwrite = v.flag(); },
   "`false`", "[Replace](publishing.md#one-run-per-repository) another run in the repository", allowed},
  {"hub_total_limit", integer, [](Config& c, Value v) { c.publishing.hub_total_limit = limit(v); },
   "none", "Hub checkpoints to keep; others are [permanently deleted](publishing.md#storage)", allowed},
  {"hub_storage_limit", text, [](Config& c, Value v) { c.publishing.hub_storage_limit = v.bytes(); },
   "[detected](publishing.md#storage)", "The account's quota, such as `1TB`", allowed},
});

constexpr auto tracker_keys = std::to_array<Key<Config>>({
  {"wandb_project", text, read_tracker_text<&TrackingSection::wandb_project>,
   "none", "Log to this [Weights & Biases](trackers.md) project", allowed},
  {"wandb_entity", text, read_tracker_text<&TrackingSection::wandb_entity>,
   "the client's", "The team, and the run's name", allowed},
  {"wandb_name", text, read_tracker_text<&TrackingSection::wandb_name>, "", "", allowed},
  {"wandb_run_id", text, read_tracker_text<&TrackingSection::wandb_run_id>,
   "random", "Create or continue the run with this id", allowed},
  {"wandb_mode", text, read_wandb_mode, "`online`", "Or `offline` or `disabled`", allowed},
  {"mlflow_experiment_name", text, read_tracker_text<&TrackingSection::mlflow_experiment_name>,
   "none", "Log to this [MLflow](trackers.md) experiment", allowed},
  {"mlflow_tracking_uri", text, read_tracker_text<&TrackingSection::mlflow_tracking_uri>,
   "the client's", "The server, and the run's name", allowed},
  {"mlflow_run_name", text, read_tracker_text<&TrackingSection::mlflow_run_name>, "", "", allowed},
  {"use_wandb", flag, [](Config& c, Value v) { c.tracking.use_wandb = v.is_on(); },
   "on with a project or experiment", "Turn a tracker on or off", allowed},
  {"use_mlflow", flag, [](Config& c, Value v) { c.tracking.use_mlflow = v.is_on(); }, "", "", allowed},
  {"tracker_timeout", integer,
   [](Config& c, Value v) { c.tracking.timeout = std::chrono::seconds(v.integer(0, mebi)); },
   "60", "Seconds that a run waits for its trackers once it has ended", allowed},
});

// axolotl writes most of these into its resolved configs. config_checks.cpp compares them with the other keys.
constexpr auto checked_keys = std::to_array<Key<Config>>({
  {"plugins", list, require_kernel_plugins, "none", "Only Liger, Cut Cross Entropy, Kernels and SwanLab", allowed},
  {"strict", flag, [](Config& c, Value v) { c.strict = v.is_on(); },
   "`false`", "If `true`, there must be no [unknown key](from-axolotl.md#what-becomes-of-each-key)", allowed},
  {"optim_args", mapping, [](Config& /*c*/, Value v) { require_optimizer_arguments(v); },
   "none", "Its `lr`, `betas`, `eps` and `weight_decay` must equal the optimizer's keys", allowed},
  {"push_to_hub", flag, require_flag, "none", "Must not be `false` beside `hub_model_id`, which uploads", allowed},
  {"base_model_config", text, [](Config& /*c*/, Value v) { v.text(); }, "none", "Must equal `base_model`", allowed},
  {"tokenizer_config", text, [](Config& /*c*/, Value v) { v.text(); }, "", "", allowed},
  {"batch_size", integer, [](Config& /*c*/, Value v) { v.integer(1, max_batch); },
   "none", "Needs `gradient_accumulation_steps` or `global_batch_size`", allowed},
});
// clang-format on

const auto& groups() {
  static const auto all = std::to_array<std::span<const Key<Config>>>(
      {model_keys, lora_keys, data_keys, batch_keys, optimizer_keys, engine_keys, output_keys,
       evaluation_keys(), tracker_keys, checked_keys});
  return all;
}

}  // namespace table

template <class Target>
std::vector<std::string_view> all_names(std::span<const Key<Target>> keys, const AxolotlKeys& axolotl) {
  std::vector<std::string_view> names;
  for (const Key<Target>& key : keys) names.push_back(key.name);
  for (const AxolotlKey& key : axolotl) names.push_back(key.name);
  return names;
}

template <class Target>
KeyEffect apply_from_table(std::span<const Key<Target>> keys, const AxolotlKeys& axolotl, Target& target,
                           const ConfigValue& value) {
  if (const auto key = std::ranges::find(keys, value.key(), &Key<Target>::name); key != keys.end()) {
    if (!value.node().IsNull()) key->read(target, value);
    return KeyEffect::applied;
  }
  const auto other = std::ranges::find(axolotl, value.key(), &AxolotlKey::name);
  if (other == axolotl.end()) reject_unknown_key(value.key(), all_names(keys, axolotl));
  other->require_harmless(value);
  return KeyEffect::ignored;
}

}  // namespace

std::span<const std::span<const Key<Config>>> config_key_groups() { return table::groups(); }
std::span<const Key<DatasetEntry>> dataset_keys() { return table::entry_keys; }

const std::vector<Key<Config>>& config_keys() {
  const auto all = std::views::join(table::groups());
  static const std::vector<Key<Config>> keys(all.begin(), all.end());
  return keys;
}

const Key<Config>* find_config_key(std::string_view name) {
  const auto key = std::ranges::find(config_keys(), name, &Key<Config>::name);
  return key == config_keys().end() ? nullptr : &*key;
}

std::vector<std::string_view> known_key_names() { return all_names<Config>(config_keys(), axolotl_keys()); }

std::optional<ValueType> type_of_key(std::string_view name) {
  if (const Key<Config>* key = find_config_key(name)) return key->type;
  const auto other = std::ranges::find(axolotl_keys(), name, &AxolotlKey::name);
  return other == axolotl_keys().end() ? std::nullopt : std::optional(other->type);
}

void reject_unknown_key(std::string_view name, std::vector<std::string_view> known) {
  // Of two equally close keys, suggest the one that begins like the name.
  std::ranges::stable_partition(known,
                                [&](std::string_view key) { return key.starts_with(name.substr(0, 3)); });
  const std::optional<std::string_view> suggestion = meant_key(name, known);
  throw InputError(
      "unknown key {}; {}", in_quotes(name),
      suggestion ? fmt::format("did you mean '{}'?", *suggestion) : "docs/configuration.md lists the keys");
}

KeyEffect apply_key(Config& config, const ConfigValue& value) {
  return apply_from_table<Config>(config_keys(), axolotl_keys(), config, value);
}

KeyEffect apply_key(DatasetEntry& entry, const ConfigValue& value) {
  return apply_from_table(dataset_keys(), axolotl_dataset_keys(), entry, value);
}

std::string_view lr_scheduler_name(ScheduleKind kind) {
  for (const auto& [name, each] : table::schedulers) {
    if (each == kind) return name;
  }
  return "unknown";
}

}  // namespace zrun
