#pragma once

#include "checkpoint/weight_files.h"

// LoRA adapters in PEFT's format.
namespace zrun {

struct AdapterConfig {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;

  double scale() const;
  // The text of an adapter_config.json.
  std::string json(const std::string& base_model, const std::vector<std::string>& target_modules) const;
};

struct AdapterFiles {
  // Throws an InputError unless the folder holds a plain LoRA, whose matrices come in pairs of its rank.
  AdapterFiles(FileSystem& files, Path adapter_folder);

  Path folder;
  AdapterConfig config;
  WeightFiles weights;
  std::vector<std::string> modules;  // Those that have an A and a B.
  // For each tensor of the model that the adapter holds whole, its name in the adapter.
  std::map<std::string, std::string> replacements;
};

}  // namespace zrun
