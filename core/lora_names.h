#pragma once

#include <string>
#include <string_view>

// The names that PEFT gives an adapter's tensors.
namespace zrun {

constexpr std::string_view adapter_tensor_prefix = "base_model.model.";
constexpr std::string_view lora_a_suffix = ".lora_A.weight";
constexpr std::string_view lora_b_suffix = ".lora_B.weight";

inline std::string lora_a_name(std::string_view module) {
  return std::string(adapter_tensor_prefix).append(module).append(lora_a_suffix);
}

inline std::string lora_b_name(std::string_view module) {
  return std::string(adapter_tensor_prefix).append(module).append(lora_b_suffix);
}

}  // namespace zrun
