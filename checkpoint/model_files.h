#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/file_names.h"
#include "core/json.h"
#include "core/safetensors.h"

namespace zrun {

constexpr std::string_view single_weights_name = "model.safetensors";
constexpr std::string_view weights_index_name = "model.safetensors.index.json";

constexpr std::string_view config_name = "config.json";
constexpr std::string_view adapter_config_name = "adapter_config.json";
constexpr std::string_view adapter_weights_name = "adapter_model.safetensors";
constexpr std::string_view base_fingerprint_name = "zrun-base.txt";
constexpr std::string_view generation_config_name = "generation_config.json";
constexpr int64_t max_model_config_bytes = 16 * mebi;
constexpr std::string_view trainer_state_name = "trainer_state.json";
// Copied from the base model, where it has them.
constexpr auto companion_names = std::to_array<std::string_view>(
    {generation_config_name, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
     "added_tokens.json", chat_template_name, "vocab.json", "merges.txt", "tokenizer.model"});

// Maps file names to their contents.
using SmallFiles = std::map<std::string, std::string>;

// The text of a config.json for weights of `type`. `origin` starts any error message.
std::string config_with_type(Json config, std::string_view origin, DType type);

// The config.json and companions of a model folder, for weights of `type`.
SmallFiles read_companions(const Path& folder, DType type);

// Without such a file a folder does not load, so it is written last.
inline bool is_config_file(std::string_view name) {
  return name == config_name || name == adapter_config_name;
}

// zrun never runs these, but transformers needs them beside a model whose config has an `auto_map`.
inline bool is_remote_code(std::string_view path) {
  return path.ends_with(".py") && path.find('/') == std::string_view::npos;
}

bool is_adapter(std::span<const TensorInfo> tensors);

// Whether a saved model or adapter can have a file of this name.
bool is_model_file(std::string_view name);

// The layout of the weight files that from_pretrained or PEFT loads. Every rank computes the same layout.
struct ModelFiles {
  struct WeightsFile {
    std::string name;
    SafetensorsLayout layout;
  };
  struct Place {
    size_t file = 0;
    int64_t offset = 0;
  };

  static constexpr int64_t default_file_bytes = 5'000'000'000;
  ModelFiles(std::vector<TensorInfo> model_tensors, DType weight_type,
             int64_t max_file_bytes = default_file_bytes);

  // Returns nullopt if there is only one file.
  std::optional<std::string> index_json() const;

  std::vector<TensorInfo> tensors;
  DType type;
  std::vector<WeightsFile> files;
  std::vector<Place> places;  // By tensor.
};

}  // namespace zrun
