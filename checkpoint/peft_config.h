#pragma once

#include <memory>
#include <set>

#include "core/json.h"

namespace zrun {

struct AdapterConfig {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> modules_to_save;
  // trainable_token_indices, by the end of a module's name. A plain list has the empty name.
  std::map<std::string, std::vector<int64_t>> token_rows;

  double scale() const;
  // The text of an adapter_config.json.
  std::string json(const std::string& base_model, const std::vector<std::string>& target_modules) const;
};

// What an adapter_config.json makes PEFT do with each module of a model. PEFT builds its layers from this
// alone, and then loads only the tensors that have a place in them.
class PeftConfig {
 public:
  // Throws an InputError that names any field whose effect zrun lacks or does not know.
  explicit PeftConfig(const Path& path);

  // With targets_all_linear, the caller must know which modules are linear layers.
  bool targets(const std::string& module) const;
  // Whether the module is, or lies in, one of modules_to_save.
  bool saves_whole(std::string_view module) const;
  // The module's settings after rank_pattern and alpha_pattern have been applied.
  AdapterConfig settings_of(const std::string& module) const;
  // The token ids that trainable_token_indices selects for this module. Empty if it does not apply.
  std::vector<int64_t> trained_tokens(std::string_view module) const;

  std::string text;
  AdapterConfig defaults;
  bool targets_all_linear = false;
  bool uses_dora = false;
  bool has_lora_bias = false;
  bool starts_at_zero = true;    // If true, a target without tensors changes nothing.
  bool ties_saved_head = false;  // The LM head is tied to the embedding's copy in modules_to_save.
  bool trains_tokens = false;

 private:
  struct Rules;
  std::shared_ptr<const Rules> rules_;
};

}  // namespace zrun
