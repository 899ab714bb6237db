#include "checkpoint/adapter_files.h"

#include <fmt/ranges.h>

#include "checkpoint/model_weights.h"
#include "checkpoint/resizing.h"
#include "core/hash.h"
#include "core/lora_names.h"

namespace zrun {
namespace {

constexpr std::string_view lora_marker = ".lora_";

Path find_adapter_config(FileSystem& files, const Path& folder) {
  if (files.exists(folder / adapter_config_name)) return folder / adapter_config_name;
  throw InputError(
      "{} has no {}; set lora_model_dir to the folder of a LoRA adapter, or of one of its checkpoints",
      folder.string(), adapter_config_name);
}

std::string find_adapter_weights(FileSystem& files, const Path& folder) {
  for (const std::string_view name : {adapter_weights_name, pickled_adapter_name}) {
    if (files.exists(folder / name)) return std::string(name);
  }
  throw InputError("{} has neither {} nor {}; copy or save the adapter again", folder.string(),
                   adapter_weights_name, pickled_adapter_name);
}

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

// Removes a component such as "base_layer" from a tensor's name, and returns whether it was there.
bool remove_level(std::string& name, std::string_view level) {
  const size_t at = name.find(fmt::format(".{}.", level));
  if (at != std::string::npos) name.erase(at, level.size() + 1);
  return at != std::string::npos;
}

}  // namespace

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
  constexpr std::string_view way_out = "or to use this model anyway, add --allow_other_base=true";
  const std::optional<std::string> text = read_base_record(files, adapter_folder);
  if (!text) return;
  const std::string_view saved = trim(*text);
  const std::optional<Resizing> resizing = parse_resized_base_record(saved);
  if (!saved.starts_with("1 ") && !saved.starts_with("2 ") && !resizing) {
    throw InputError(
        "{} is damaged or from a later zrun, so the adapter's base model is not known; upgrade zrun, {}",
        (adapter_folder / base_fingerprint_name).string(), way_out);
  }
  const std::string wanted = saved.starts_with("1 ") ? sampled_base_record(base)
                             : resizing              ? resized_base_record(digest(), *resizing)
                                                     : base_record(digest());
  if (saved == trim(wanted)) return;
  throw InputError(
      "the adapter in {} was trained on other weights than those of base_model (is the adapter already "
      "merged into it? Then use that model without the adapter); set base_model to the adapter's base "
      "model, {}",
      adapter_folder.string(), way_out);
}

AdapterFiles::AdapterFiles(FileSystem& files, Path adapter_folder)
    : folder(std::move(adapter_folder)),
      peft(find_adapter_config(files, folder)),
      config(peft.defaults),
      weights(files, folder, {find_adapter_weights(files, folder)}),
      weights_path(folder / *weights.file_names().begin()) {
  for (const std::string& name : weights.names()) {
    if (!name.starts_with(adapter_tensor_prefix)) {
      refuse(name, fmt::format("does not start with '{}', so PEFT would not load it; save the adapter again "
                               "with PEFT's save_pretrained",
                               adapter_tensor_prefix));
    }
    weights.check_crc(name);
    const std::string own = name.substr(adapter_tensor_prefix.size());
    const bool is_used = own.find(lora_marker) != std::string::npos ? take_lora_tensor(name, own)
                         : own.ends_with(token_rows_suffix)         ? take_token_rows(name, own)
                                                                    : take_whole_tensor(name, own);
    if (is_used) {
      weights.require(std::array{TensorInfo{name, weights.find(name)->shape}});
    } else {
      ignored_.push_back(name);
    }
  }
  for (const auto& entry : loras) modules.push_back(entry.first);
  if (modules.empty()) {
    throw InputError(
        "{} holds no LoRA matrix for the target_modules of its {}; check that the two belong together",
        weights_path.string(), adapter_config_name);
  }
  if (peft.trains_tokens && token_rows.empty()) {
    throw InputError("{} lacks the rows of trainable_token_indices; check that {} belongs to it",
                     weights_path.string(), adapter_config_name);
  }
}

void AdapterFiles::refuse(const std::string& name, std::string_view problem) const {
  throw InputError("{} in {} {}", in_quotes(name), weights_path.string(), problem);
}

bool AdapterFiles::is_adapted(const std::string& module) const {
  return peft.targets(module) && (!peft.targets_all_linear || weights.find(lora_a_name(module)) != nullptr ||
                                  weights.find(lora_b_name(module)) != nullptr);
}

bool AdapterFiles::has_tensors_in(const std::string& module) const {
  return std::ranges::any_of(
      std::array{"weight", "bias", "base_layer.weight", "base_layer.bias"}, [&](const char* part) {
        return weights.find(fmt::format("{}{}.{}", adapter_tensor_prefix, module, part)) != nullptr;
      });
}

LoraModule AdapterFiles::read_lora(const std::string& module) const {
  const std::string stem = fmt::format("{}{}{}", adapter_tensor_prefix, module, lora_marker);
  const AdapterConfig settings = peft.settings_of(module);
  LoraModule lora{
      .a = lora_a_name(module), .b = lora_b_name(module), .rank = settings.rank, .scale = settings.scale()};
  lora.is_embedding =
      weights.find(stem + "embedding_A") != nullptr || weights.find(stem + "embedding_B") != nullptr;
  if (lora.is_embedding) {
    lora.a = stem + "embedding_A";
    lora.b = stem + "embedding_B";
  }
  for (const bool is_a : {true, false}) {
    const std::string& name = is_a ? lora.a : lora.b;
    const StoredTensor* matrix = weights.find(name);
    if (matrix == nullptr) refuse(module, fmt::format("lacks {}; save the adapter again", in_quotes(name)));
    if (matrix->shape.size() != 2 || matrix->shape[is_a ? 0 : 1] != lora.rank) {
      refuse(name, fmt::format("has the shape {}, but r is {}; check that {} belongs to it", matrix->shape,
                               lora.rank, adapter_config_name));
    }
  }
  const auto vector_for = [&](std::string_view key, const std::string& name) {
    if (lora.is_embedding) {
      refuse(module,
             fmt::format("is an embedding, where {} is not supported; use PEFT for this adapter", key));
    }
    const StoredTensor* vector = weights.find(name);
    if (vector == nullptr || vector->shape != Shape{weights.find(lora.b)->shape[0]}) {
      refuse(module, fmt::format("lacks the vector that {} needs; check that {} belongs to it", key,
                                 adapter_config_name));
    }
    return name;
  };
  if (peft.has_lora_bias) lora.bias = vector_for("lora_bias", stem + "B.bias");
  if (peft.uses_dora) {
    const std::string name = stem + "magnitude_vector";
    lora.magnitude = vector_for("use_dora", weights.find(name) != nullptr ? name : name + ".weight");
  }
  if (peft.saves_whole(module) ||
      weights.find(fmt::format("{}{}{}", adapter_tensor_prefix, module, token_rows_suffix)) != nullptr) {
    refuse(module,
           "is both a target and in modules_to_save or trainable_token_indices; use PEFT for this adapter");
  }
  return lora;
}

bool AdapterFiles::take_lora_tensor(const std::string& name, const std::string& own) {
  const std::string module = own.substr(0, own.find(lora_marker));
  if (!is_adapted(module)) return false;
  if (!loras.contains(module)) loras.emplace(module, read_lora(module));
  const LoraModule& lora = loras.at(module);
  return name == lora.a || name == lora.b || name == lora.bias || name == lora.magnitude;
}

bool AdapterFiles::take_token_rows(const std::string& name, const std::string& own) {
  const std::string module = own.substr(0, own.size() - token_rows_suffix.size());
  const std::vector<int64_t> rows = peft.trained_tokens(module);
  if (rows.empty()) return false;
  const Shape& shape = weights.find(name)->shape;
  if (shape.size() != 2 || std::cmp_not_equal(shape[0], std::set(rows.begin(), rows.end()).size()) ||
      shape[0] != std::ssize(rows)) {
    refuse(name,
           fmt::format("needs one row for each of trainable_token_indices, which must all differ; check "
                       "that {} belongs to it",
                       adapter_config_name));
  }
  token_rows[module + ".weight"] = {name, rows};
  return true;
}

// PEFT loads any tensor whose name is that of a parameter in the wrapped model, whatever `bias` says.
bool AdapterFiles::take_whole_tensor(const std::string& name, std::string own) {
  // PEFT saves some copies a second time under this level, and loads the first.
  if (remove_level(own, "modules_to_save")) return peft.saves_whole(module_of(own));
  const bool is_original = remove_level(own, "original_module");
  const bool is_under_tokens = remove_level(own, "token_adapter");
  const bool is_base_layer = remove_level(own, "base_layer");
  const std::string module = module_of(own);
  if (peft.saves_whole(module)) {
    if (is_base_layer) return false;
    (is_original ? replacements : copies)[own] = name;
    return true;
  }
  const bool has_tokens =
      !peft.trained_tokens(module).empty() &&
      weights.find(fmt::format("{}{}{}", adapter_tensor_prefix, module, token_rows_suffix)) != nullptr;
  if (is_original || is_under_tokens != has_tokens || is_base_layer != (has_tokens || is_adapted(module))) {
    return false;
  }
  replacements[own] = name;
  return true;
}

void AdapterFiles::require_trainable() const {
  const auto refuse_if = [&](bool has_it, std::string_view feature) {
    if (!has_it) return;
    throw InputError(
        "the adapter in {} {}, which zrun cannot train; merge it with 'zrun merge', and train a new adapter "
        "on that",
        folder.string(), feature);
  };
  refuse_if(peft.uses_dora, "has use_dora");
  refuse_if(peft.has_lora_bias, "has lora_bias");
  refuse_if(peft.ties_saved_head, "has ensure_weight_tying");
  for (const auto& [module, lora] : loras) {
    refuse_if(lora.rank != config.rank, "has a rank_pattern");
    refuse_if(lora.scale != config.scale(), "has an alpha_pattern");
  }
  // After a resize, PEFT also saves the original embedding and head, which their copies hide.
  const bool hides_both = copies.contains(embedding_weight) && copies.contains(head_weight);
  for (const auto& [tensor, name] : replacements) {
    refuse_if(!hides_both || !copies.contains(tensor), fmt::format("also replaces {}", in_quotes(tensor)));
  }
}

void AdapterFiles::check_against(const std::map<std::string, Shape>& model_tensors,
                                 const Notify& notify) const {
  std::vector<std::string> idle_targets;
  for (const auto& [tensor, shape] : model_tensors) {
    const std::string module = module_of(tensor);
    if (peft.saves_whole(module) && !copies.contains(tensor) && !tensor.ends_with("inv_freq")) {
      throw InputError("{} lacks {}, which modules_to_save needs; check that {} and base_model belong to it",
                       weights_path.string(), in_quotes(tensor), adapter_config_name);
    }
    const bool is_matrix = tensor.ends_with(".weight") && shape.size() == 2;
    if (!is_matrix || loras.contains(module) || !peft.targets(module)) continue;
    idle_targets.push_back(module);
    // Without the model, this module was not known to be linear, so its tensors were classified wrongly.
    if (peft.targets_all_linear && has_tensors_in(module)) {
      refuse(module,
             "has tensors but no LoRA matrices, although target_modules is all-linear; list the modules that "
             "have them there");
    }
  }
  if (!idle_targets.empty() && !peft.starts_at_zero) {
    throw InputError(
        "{} has no tensors for its target {}, which PEFT would change with untrained values; check that "
        "base_model is its model, or take that module out of target_modules in {}",
        weights_path.string(), in_quotes(idle_targets.front()), adapter_config_name);
  }
  if (!idle_targets.empty()) {
    notify(note("as in PEFT, the adapter does not change {} for which it has no tensors, such as {}",
                format_count(std::ssize(idle_targets), "target"), in_quotes(idle_targets.front())));
  }
  if (!ignored_.empty()) {
    notify(note("as in PEFT, ignoring {} for which {} has no place, such as {}",
                format_count(std::ssize(ignored_), "tensor"), adapter_config_name,
                in_quotes(ignored_.front())));
  }
}

}  // namespace zrun
