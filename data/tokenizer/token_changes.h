#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace zrun {

// What a run's config changes in its model's tokenizer. The members are applied in this order, as in axolotl.
struct TokenChanges {
  bool operator==(const TokenChanges&) const = default;

  std::map<int32_t, std::string> overrides;  // New texts for added tokens, by id.
  std::map<std::string, std::string> named;  // By names such as eos_token.
  std::vector<std::string> tokens;
  std::vector<std::string> additional_special;
};

}  // namespace zrun
