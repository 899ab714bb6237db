#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/json.h"

namespace zrun {

constexpr std::string_view tokenizer_json_name = "tokenizer.json";
constexpr std::string_view tokenizer_config_name = "tokenizer_config.json";
constexpr std::string_view special_tokens_map_name = "special_tokens_map.json";
constexpr std::string_view added_tokens_name = "added_tokens.json";

// A model's folder, on disk or as texts that have been read from it.
struct TokenizerFolder {
  std::optional<std::string> text(std::string_view name) const;
  Json object(std::string_view name) const;  // Empty if the file is missing.
  std::string origin(std::string_view name) const { return (path / name).string(); }

  Path path;
  const std::map<std::string, std::string>* texts = nullptr;  // By name. If set, the disk is not read.
};

// Returns the vocabulary size in a model's config, or the largest allowed size if it has none.
int64_t vocabulary_of(const Json& config);

// The ids at which generate() stops: those of generation_config.json, or without any there, of config.json.
std::vector<int32_t> stop_token_ids(const TokenizerFolder& texts);

}  // namespace zrun
