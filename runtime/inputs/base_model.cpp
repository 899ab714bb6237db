#include "runtime/inputs/base_model.h"

#include <set>

#include "checkpoint/model_files.h"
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

// Some tied models store the embedding twice. Separately trained tensors would differ from their first row
// on.
bool head_repeats_embedding(const WeightFiles& weights, const TensorInfo& embedding) {
  const TensorInfo head{std::string(head_tensor_name), embedding.shape};
  weights.require({&head, 1});
  std::vector<float> from_head(std::min(embedding.elements(), mebi));
  std::vector<float> from_embedding(from_head.size());
  weights.read(head.name, 0, from_head);
  weights.read(embedding.name, 0, from_embedding);
  return from_head == from_embedding;
}

// From the text that will be saved with the weights, so that the two cannot differ.
DecoderSpec parse_spec(const Path& folder, const SmallFiles& files, std::optional<LoraSpec> lora) {
  const std::string origin = (folder / config_name).string();
  DecoderSpec spec = parse_hf_config({parse_json(files.at(std::string(config_name)), origin), origin});
  spec.lora = std::move(lora);
  return spec;
}

}  // namespace

BaseModel::BaseModel(Path model_folder, DType saved_type, std::optional<LoraSpec> lora)
    : folder(require_folder(std::move(model_folder))),
      companion_files(read_companions(folder, saved_type)),
      spec(parse_spec(folder, companion_files, std::move(lora))),
      parameters(spec) {}

WeightFiles BaseModel::open_weights() const {
  WeightFiles weights(local_files(), folder);
  const std::vector<TensorInfo> tensors = parameters.model_layout().tensors();
  weights.require(tensors);
  std::set<std::string_view> expected;
  for (const TensorInfo& tensor : tensors) expected.insert(tensor.name);

  for (const std::string& name : weights.names()) {
    if (expected.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (name != head_tensor_name) {
      throw InputError(
          "the weights in {} include {}, for which config.json has no place; check that it belongs to them",
          folder.string(), in_quotes(name));
    }
    if (!head_repeats_embedding(weights, tensors[parameters.embedding])) {
      throw InputError(
          "{} in {} differs from the embedding that config.json ties it to; set tie_word_embeddings to false "
          "there",
          name, folder.string());
    }
  }
  return weights;
}

}  // namespace zrun
