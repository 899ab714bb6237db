#include "checkpoint/adapter_files.h"

#include <fmt/ranges.h>

#include <cmath>

#include "checkpoint/model_files.h"
#include "core/hash.h"
#include "core/lora_names.h"
#include "core/text_file.h"

namespace zrun {
namespace {

// They describe the adapter, or choose its modules, which its tensors tell too. Any other key that is set may
// change the arithmetic, in this PEFT or a later one.
constexpr auto plain_lora_keys = std::to_array<std::string_view>({"auto_mapping",
                                                                  "base_model_name_or_path",
                                                                  "bias",
                                                                  "ensure_weight_tying",
                                                                  "exclude_modules",
                                                                  "inference_mode",
                                                                  "init_lora_weights",
                                                                  "layers_pattern",
                                                                  "layers_to_transform",
                                                                  "lora_alpha",
                                                                  "lora_dropout",
                                                                  "megatron_core",
                                                                  "modules_to_save",
                                                                  "peft_type",
                                                                  "peft_version",
                                                                  "qalora_group_size",
                                                                  "r",
                                                                  "revision",
                                                                  "target_modules",
                                                                  "task_type",
                                                                  "use_rslora"});

AdapterConfig read_adapter_config(FileSystem& files, const Path& folder) {
  const Path path = folder / adapter_config_name;
  if (!files.exists(path)) {
    throw InputError(
        "{} has no {}; set lora_model_dir to the folder of a LoRA adapter, or of one of its checkpoints",
        folder.string(), adapter_config_name);
  }
  if (!files.exists(folder / adapter_weights_name)) {
    throw InputError("{} has no {}; if it has a .bin file, save the adapter again with PEFT", folder.string(),
                     adapter_weights_name);
  }
  const Json json = read_json_object(path, max_model_config_bytes);
  const JsonFields fields(json, path.string());
  if (fields.text("peft_type") != "LORA") fields.refuse_unsupported("peft_type", "zrun has LORA only");
  for (const auto& [key, value] : json.items()) {
    if (value.empty() || value == false || std::ranges::count(plain_lora_keys, key) > 0) continue;
    fields.refuse_unsupported(key,
                              "zrun has plain LoRA, with one rank and one alpha; use PEFT for this adapter");
  }
  // The others, such as PiSSA, also change the model's own weights.
  if (const Json& start = fields.optional("init_lora_weights");
      start.is_string() && start != "gaussian" && start != "orthogonal" && start != "eva") {
    fields.refuse_unsupported("init_lora_weights", "convert the adapter to a plain LoRA with PEFT");
  }
  const Json& dropout = fields.optional("lora_dropout");
  if (!dropout.is_null() && (!dropout.is_number() || dropout < 0 || dropout >= 1)) {
    fields.reject("lora_dropout", "a number from 0 to below 1");
  }
  return {fields.integer("r", 1, mebi), fields.positive("lora_alpha"),
          dropout.is_null() ? 0 : dropout.get<double>(), fields.flag_or("use_rslora", false)};
}

}  // namespace

double AdapterConfig::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

std::string AdapterConfig::json(const std::string& base_model,
                                const std::vector<std::string>& target_modules) const {
  const bool is_whole = alpha == std::floor(alpha) && alpha < gibi;
  const Json fields{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", base_model},
                    {"r", rank},
                    {"lora_alpha", is_whole ? Json(static_cast<int64_t>(alpha)) : Json(alpha)},
                    {"lora_dropout", dropout},
                    {"use_rslora", rank_stabilized},
                    {"target_modules", target_modules},
                    {"bias", "none"},
                    {"fan_in_fan_out", false},
                    {"inference_mode", true},
                    {"modules_to_save", nullptr}};
  return fields.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Saving a model again may add or drop a tied head and rope's frequencies, so those do not count.
std::string sampled_base_record(const WeightFiles& model) {
  Sha256 digest;
  for (const std::string& name : model.names()) {
    const StoredTensor& stored = *model.find(name);
    const DType type = stored.type.value_or(DType::i32);
    if (type == DType::i32 || name.starts_with("lm_head.") || name.ends_with("inv_freq")) continue;
    std::vector<float> values(std::min(stored.bytes.size() / element_bytes(type), kibi));
    std::vector<std::byte> rounded(stored_bytes(DType::bf16, std::ssize(values)));
    model.read(name, 0, values);
    encode_floats(DType::bf16, values, rounded);
    digest.update(rounded);
  }
  return fmt::format("1 {}\n", to_hex(digest.finish()));
}

void require_trained_on(FileSystem& files, const Path& adapter_folder, const WeightFiles& base,
                        const std::function<std::string()>& digest) {
  constexpr std::string_view way_out = "or if this model is meant, add --allow_other_base=true";
  const Path path = adapter_folder / base_fingerprint_name;
  if (!files.exists(path)) return;
  const std::string text = read_text_file(path, kibi);
  const std::string_view saved = trim(text);
  if (!saved.starts_with("1 ") && !saved.starts_with("2 ")) {
    throw InputError(
        "{} is damaged or of a later zrun, so the adapter's model is not known; upgrade zrun, {}",
        path.string(), way_out);
  }
  if (saved == trim(saved.starts_with("1 ") ? sampled_base_record(base) : base_record(digest()))) return;
  throw InputError(
      "the adapter in {} was trained on other weights than base_model has, which may be merged already; set "
      "base_model to the adapter's model, {}",
      adapter_folder.string(), way_out);
}

AdapterFiles::AdapterFiles(FileSystem& files, Path adapter_folder)
    : folder(std::move(adapter_folder)),
      config(read_adapter_config(files, folder)),
      weights(files, folder, {std::string(adapter_weights_name)}) {
  const auto refuse = [&](const std::string& name, std::string_view fault) {
    throw InputError("{} in {} {}", in_quotes(name), (folder / adapter_weights_name).string(), fault);
  };
  for (const std::string& name : weights.names()) {
    const Shape& shape = weights.find(name)->shape;
    const bool is_a = name.ends_with(lora_a_suffix);
    const bool is_matrix = is_a || name.ends_with(lora_b_suffix);
    if (!name.starts_with(adapter_tensor_prefix) ||
        (!is_matrix && name.find(".lora_") != std::string::npos)) {
      refuse(name, "is not supported; zrun has LoRA on linear maps, under PEFT's names");
    }
    weights.require(std::array{TensorInfo{name, shape}});
    std::string own = name.substr(adapter_tensor_prefix.size());
    if (!is_matrix) {
      constexpr std::string_view wrapper = ".base_layer";
      if (const size_t at = own.find(wrapper); at != std::string::npos) own.erase(at, wrapper.size());
      replacements[own] = name;
      continue;
    }
    own.resize(own.size() - std::min(own.size(), lora_a_suffix.size()));
    if (shape.size() != 2 || shape[is_a ? 0 : 1] != config.rank) {
      refuse(name, fmt::format("has the shape {}, but r is {}; check that {} belongs to it", shape,
                               config.rank, adapter_config_name));
    }
    if (weights.find(is_a ? lora_b_name(own) : lora_a_name(own)) == nullptr) {
      refuse(name, "lacks its other matrix; save the adapter again");
    }
    if (is_a) modules.push_back(own);
  }
  if (modules.empty()) {
    throw InputError("{} holds no LoRA matrix, so it would change nothing; save the adapter again",
                     (folder / adapter_weights_name).string());
  }
}

}  // namespace zrun
