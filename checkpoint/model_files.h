#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/safetensors.h"

namespace zrun {

constexpr std::string_view single_weights_name = "model.safetensors";
constexpr std::string_view weights_index_name = "model.safetensors.index.json";

// Whether a file of this name is part of a model's weights.
bool is_weights_file(std::string_view name);

// Where each tensor lies in the files that from_pretrained loads. Every rank computes the same.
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

  // Nothing if there is only one file.
  std::optional<std::string> index_json() const;

  std::vector<TensorInfo> tensors;
  DType type;
  std::vector<WeightsFile> files;
  std::vector<Place> places;  // By tensor.
};

}  // namespace zrun
