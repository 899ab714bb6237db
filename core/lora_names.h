#pragma once

#include <string>
#include <string_view>

// The names that PEFT gives an adapter's tensors.
namespace zrun {

constexpr std::string_view adapter_tensor_prefix = "base_model.model.";
constexpr std::string_view lora_a_suffix = ".lora_A.weight";
constexpr std::string_view lora_b_suffix = ".lora_B.weight";

constexpr std::string_view embedding_a_suffix = ".lora_embedding_A";
constexpr std::string_view embedding_b_suffix = ".lora_embedding_B";
constexpr std::string_view token_rows_suffix = ".token_adapter.trainable_tokens_delta";

inline std::string adapter_tensor_name(std::string_view name, std::string_view suffix = "") {
  return std::string(adapter_tensor_prefix).append(name).append(suffix);
}

inline std::string lora_a_name(std::string_view module) { return adapter_tensor_name(module, lora_a_suffix); }
inline std::string lora_b_name(std::string_view module) { return adapter_tensor_name(module, lora_b_suffix); }

// Every adapter has such a tensor.
inline bool is_lora_a(std::string_view name) {
  return name.starts_with(adapter_tensor_prefix) &&
         (name.ends_with(lora_a_suffix) || name.ends_with(embedding_a_suffix));
}

// Whether an entry of modules_to_save covers the module. PEFT matches any suffix of the module's name or of a
// parent's, so "norm" also saves every "input_layernorm".
inline bool is_saved_by(std::string_view module, std::string_view entry) {
  while (!module.ends_with(entry)) {
    const size_t dot = module.rfind('.');
    if (dot == std::string_view::npos) return false;
    module = module.substr(0, dot);
  }
  return true;
}

}  // namespace zrun
