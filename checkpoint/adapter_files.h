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

// The text of a zrun-base.txt, from the model_digest() of the adapter's base.
inline std::string base_record(std::string_view digest) { return fmt::format("2 {}\n", digest); }

// The text of one of version 1, whose digest is only of the start of each tensor.
std::string sampled_base_record(const WeightFiles& model);

// Throws an InputError if zrun trained the adapter in this folder on another model. `digest` gives the
// model_digest() of `base`, and is called only if the adapter records one.
void require_trained_on(FileSystem& files, const Path& adapter_folder, const WeightFiles& base,
                        const std::function<std::string()>& digest);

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
