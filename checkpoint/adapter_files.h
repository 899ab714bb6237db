#pragma once

#include "checkpoint/weight_files.h"
#include "core/text.h"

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

// A line of text with a digest of the start of each of a model's tensors. A bf16 copy has the same.
std::string fingerprint_of(const WeightFiles& model);

// Warns if zrun trained the adapter in this folder on other weights than those with this fingerprint.
void compare_fingerprints(FileSystem& files, const Path& adapter_folder, const std::string& fingerprint,
                          const Notify& notify);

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
