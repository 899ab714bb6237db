#pragma once

#include "checkpoint/peft_config.h"
#include "checkpoint/weight_files.h"
#include "core/text.h"

// LoRA adapters in PEFT's format.
namespace zrun {

// Where `zrun merge` writes, inside output_dir.
constexpr std::string_view merged_folder_name = "merged";

// The text of a zrun-base.txt, from the model_digest() of the adapter's base.
inline std::string base_record(std::string_view digest) { return fmt::format("2 {}\n", digest); }

// The text of a version 1 zrun-base.txt, which hashes only the start of each tensor. Used to check old
// adapters.
std::string sampled_base_record(const WeightFiles& model);

// Throws an InputError if zrun trained this adapter on another base model. `digest` must return the
// model_digest() of `base`. It reads all weights, so it is only called if the adapter records a digest.
void require_trained_on(FileSystem& files, const Path& adapter_folder, const WeightFiles& base,
                        const std::function<std::string()>& digest);

// The names of one module's tensors in the adapter. A name is empty if there is no such tensor.
struct LoraModule {
  std::string a;          // [rank, inputs], or for an embedding [rank, tokens].
  std::string b;          // [outputs, rank]
  std::string bias;       // [outputs], with lora_bias.
  std::string magnitude;  // [outputs], with DoRA.
  int64_t rank = 0;
  double scale = 0;
  bool is_embedding = false;
};

// Rows of a weight that trainable_token_indices replaces.
struct TokenRows {
  std::string name;  // In the adapter.
  std::vector<int64_t> rows;
};

// An adapter's tensors, classified by what PEFT does with them.
class AdapterFiles {
 public:
  // Throws an InputError unless zrun can apply all that PEFT would.
  AdapterFiles(FileSystem& files, Path adapter_folder);

  // Throws an InputError unless a config of zrun's could have made this adapter.
  void require_trainable() const;

  // Throws an InputError if PEFT would need a tensor for this model that the adapter lacks. It notes what
  // PEFT ignores.
  void check_against(const std::map<std::string, Shape>& model_tensors, const Notify& notify) const;

  Path folder;
  PeftConfig peft;
  AdapterConfig config;
  WeightFiles weights;
  Path weights_path;
  std::map<std::string, LoraModule> loras;  // By module.
  std::vector<std::string> modules;         // The keys of `loras`.
  // Keyed by the name of the base model's tensor. A replacement overwrites that tensor and any that is tied
  // to it. A copy, from modules_to_save, replaces it in one module only.
  std::map<std::string, std::string> replacements;
  std::map<std::string, std::string> copies;
  std::map<std::string, TokenRows> token_rows;

 private:
  [[noreturn]] void refuse(const std::string& name, std::string_view problem) const;
  bool is_adapted(const std::string& module) const;
  bool has_tensors_in(const std::string& module) const;
  LoraModule read_lora(const std::string& module) const;
  // These return whether PEFT uses the tensor. `own` is its name without PEFT's prefix.
  bool take_lora_tensor(const std::string& name, const std::string& own);
  bool take_token_rows(const std::string& name, const std::string& own);
  bool take_whole_tensor(const std::string& name, std::string own);

  std::vector<std::string> ignored_;
};

}  // namespace zrun
