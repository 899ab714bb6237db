#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace zrun::hub {

// The rules of one .gitignore, as git reads them.
class GitIgnore {
 public:
  explicit GitIgnore(std::string_view text = "");

  // `path` is below the file's folder. The caller does not ask about what lies in an ignored folder.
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
