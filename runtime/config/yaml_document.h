#pragma once

#include <yaml-cpp/yaml.h>

#include <map>
#include <string>

namespace zrun {

struct YamlDocument {
  YAML::Node root;
  // The top-level keys whose values have or contain an anchor, and whether an alias refers to one of those.
  std::map<std::string, bool> anchor_holders;
};

// Parses one document, and resolves its merge keys (<<) as PyYAML does. Aliases that form a cycle or expand
// to too much are an InputError, so the result is safe to walk. `origin` starts any error message.
YamlDocument parse_yaml(const std::string& text, const std::string& origin);

}  // namespace zrun
