#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace zrun::hub {

// The rules of one .gitignore, as git reads them.
class GitIgnore {
 public:
  explicit GitIgnore(std::string_view text = "");

  // `path` is relative to the .gitignore's folder. The caller must not pass paths inside an ignored folder.
  bool ignores(std::string_view path, bool is_folder) const;

 private:
  struct Rule {
    std::vector<std::string> parts;
    bool is_negated = false;
    bool needs_folder = false;
  };

  std::vector<Rule> rules_;
};

}  // namespace zrun::hub
