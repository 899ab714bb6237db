#include "runtime/session/inputs/base_model.h"

#include <set>

#include "checkpoint/model_weights.h"
#include "core/text.h"
#include "model/hf_config.h"

namespace zrun {
namespace {

Path require_folder(Path folder) {
  std::error_code unreachable;
  if (!std::filesystem::is_directory(folder, unreachable)) {
    throw InputError("base_model {} is not a folder; give one, or ORG/NAME for a model on the Hub",
                     in_quotes(folder.string()));
  }
  if (!local_files().exists(folder / config_name) && local_files().exists(folder / adapter_config_name)) {
    throw InputError(
        "base_model {} is a LoRA adapter; name its model there, and the adapter as lora_model_dir",
        in_quotes(folder.string()));
  }
  return folder;
}

// From the text that will be saved with the weights, so that the two cannot differ.
DecoderSpec parse_spec(const Path& folder, const SmallFiles& files) {
  const std::string origin = (folder / config_name).string();
  return parse_hf_config({parse_json(files.at(std::string(config_name)), origin), origin});
}

}  // namespace

BaseModel::BaseModel(Path model_folder, DType saved_type)
    : folder(require_folder(std::move(model_folder))),
      companion_files(read_companions(folder, saved_type)),
      spec(parse_spec(folder, companion_files)),
      parameters(spec) {
  const Json config = parse_json(companion_files.at(std::string(config_name)), config_name);
  if (const std::optional<Json> names = architectures_with_head({config, std::string(config_name)})) {
    set_in_saved_config("architectures", *names);
  }
}

std::string BaseModel::describe_storage(DType type) const {
  if (!spec.quantization) return std::string(type_name(type));
  int64_t quantized = 0;
  for (const Parameter& parameter : parameters.layout.frozen_parameters()) {
    if (parameter.traits.storage.type) quantized += parameter.elements.size();
  }
  return fmt::format("{}, with {} quantized to {}", type_name(type), format_count(quantized),
                     type_name(spec.quantization->type));
}

WeightFiles BaseModel::open_weights() const {
  WeightFiles weights = open_stored_weights(local_files(), folder);
  standardize_names(weights, spec.tied_embedding);
  std::vector<TensorInfo> tensors = parameters.model_tensors;
  for (TensorInfo& tensor : tensors) {
    if (has_token_rows(tensor.name)) tensor.shape[0] = stored_vocabulary;
  }
  if (!spec.tied_embedding && weights.find(head_weight) == nullptr &&
      weights.find(embedding_weight) != nullptr) {
    throw InputError(
        "the weights in {} lack {}; if the model uses its embedding as its head, set tie_word_embeddings to "
        "true in its config.json",
        folder.string(), head_weight);
  }
  weights.require(tensors);
  std::set<std::string_view> expected{head_weight};
  for (const TensorInfo& tensor : tensors) expected.insert(tensor.name);

  for (const std::string& name : weights.names()) {
    if (expected.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    throw InputError(
        "the weights in {} include {}, for which config.json has no place; check that it belongs to them",
        folder.string(), in_quotes(name));
  }
  return weights;
}

void BaseModel::resize(const Resizing& wanted) {
  resizing = wanted;
  spec.vocabulary = wanted.rows;
  if (spec.padding_token >= wanted.rows) spec.padding_token = -1;
  parameters = DecoderParameters(spec);
  set_vocabulary_size(companion_files.at(std::string(config_name)), wanted.rows);
}

WeightFiles BaseModel::resized(const WeightFiles& stored) const {
  return resizing ? resize_vocabulary(stored, stored_vocabulary, *resizing) : stored;
}

bool BaseModel::must_untie_head(const WeightFiles& weights) const {
  return spec.tied_embedding && head_differs_from_embedding(weights);
}

void BaseModel::untie_head(const Notify& notify) {
  spec.tied_embedding = false;
  was_untied = true;
  parameters = DecoderParameters(spec);
  set_in_saved_config("tie_word_embeddings", false);
  notify(
      note("lm_head.weight differs from the embedding that config.json ties it to, so the two are trained "
           "separately, as in transformers"));
}

void BaseModel::untie_head_by_local_weights(const Notify& notify) {
  if (!spec.tied_embedding || !has_weights(local_files(), folder)) return;
  try {
    if (must_untie_head(open_weights())) untie_head(notify);
  } catch (const InputError& error) {
    notify(note("planning from config.json alone, because {}", error.what()));
  }
}

void BaseModel::allow_positions(int64_t sequence_len, const Notify& notify) {
  const Path path = folder / config_name;
  const Json config = read_json_object(path, max_model_config_bytes);
  if (!needs_more_positions({config, path.string()}, sequence_len, notify)) return;
  set_in_saved_config("max_position_embeddings", sequence_len);
}

// An adapter is saved without a config.json, and its merge makes the same changes.
void BaseModel::set_in_saved_config(const std::string& key, const Json& value) {
  const auto file = companion_files.find(std::string(config_name));
  if (file == companion_files.end()) return;
  Json config = parse_json(file->second, config_name);
  config[key] = value;
  file->second = config.dump(2) + "\n";
}

}  // namespace zrun
