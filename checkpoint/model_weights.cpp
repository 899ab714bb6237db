#include "checkpoint/model_weights.h"

#include <fmt/ranges.h>

#include "checkpoint/bitsandbytes.h"
#include "core/file_operations.h"
#include "core/text.h"

namespace zrun {
namespace {

std::optional<std::string_view> find_weights_entry(FileSystem& files, const Path& folder) {
  const auto* name = std::ranges::find_if(weights_entry_names,
                                          [&](std::string_view each) { return files.exists(folder / each); });
  return name == weights_entry_names.end() ? std::nullopt : std::optional(*name);
}

std::string standard_name(const std::string& name) {
  const std::string prefix = "model.";
  if (name.starts_with("model.model.") || name.starts_with("model.lm_head.")) {
    return name.substr(prefix.size());
  }
  for (const std::string_view part : {"embed_tokens.", "layers.", "norm."}) {
    if (name.starts_with(part)) return prefix + name;
  }
  return name;
}

}  // namespace

bool is_pickled_weights_file(std::string_view name) {
  return name == pickled_adapter_name ||
         (name.starts_with("pytorch_model") && (name.ends_with(".bin") || name.ends_with(".bin.index.json")));
}

bool has_weights(FileSystem& files, const Path& folder) {
  return find_weights_entry(files, folder).has_value();
}

std::set<std::string> read_weights_index(FileSystem& files, const Path& path) {
  refuse_lfs_pointer(read_head(*files.open(path, OpenMode::read), kibi), path);
  const Json index = read_json_object(path, 64 * mebi);
  const JsonFields weight_map = JsonFields(index, path.string()).object("weight_map");
  std::set<std::string> names;
  for (const auto& entry : index["weight_map"].items()) {
    const Path name = weight_map.text(entry.key());
    if (name != name.filename()) weight_map.reject(entry.key(), "the name of a file in the same folder");
    names.insert(name.string());
  }
  return names;
}

WeightFiles open_stored_weights(FileSystem& files, const Path& folder) {
  const std::optional<std::string_view> entry = find_weights_entry(files, folder);
  if (!entry) {
    throw InputError("{} has none of {}; add the weights, or set reinit_weights: true to train from scratch",
                     folder.string(), fmt::join(weights_entry_names, ", "));
  }
  WeightFiles weights(
      files, folder,
      is_weights_index(*entry) ? read_weights_index(files, folder / *entry) : std::set{std::string(*entry)});
  unpack_bitsandbytes(weights);
  return weights;
}

void standardize_names(WeightFiles& weights, bool config_ties_head) {
  for (const std::string& name : weights.names()) weights.rename(name, standard_name(name));
  const std::vector<std::string> names = weights.names();
  const bool has_embedding = std::ranges::any_of(
      names, [](const std::string& name) { return name.ends_with("embed_tokens.weight"); });
  // Another architecture may have its own name for the embedding.
  const bool is_decoder = weights.find("model.norm.weight") != nullptr;
  if (config_ties_head && is_decoder && !has_embedding && weights.find(head_weight) != nullptr) {
    weights.rename(head_weight, embedding_weight);
  }
}

bool head_differs_from_embedding(const WeightFiles& weights) {
  const StoredTensor* embedding = weights.find(embedding_weight);
  if (embedding == nullptr || weights.find(head_weight) == nullptr) return false;
  weights.require(
      std::array{TensorInfo{embedding_weight, embedding->shape}, TensorInfo{head_weight, embedding->shape}});
  return !weights.are_equal(head_weight, embedding_weight);
}

}  // namespace zrun
