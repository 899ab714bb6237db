#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace zrun::hub {

// Glob patterns with the official client's rules: "*" also matches "/", and "folder/" matches everything
// inside.
class Patterns {
 public:
  explicit Patterns(const std::vector<std::string>& patterns);

  bool empty() const { return names_.empty() && wildcards_.empty(); }
  bool match(const std::string& path) const;
  // Whether one of the patterns matches every possible path in `folder`.
  bool match_all_in(const std::string& folder) const;

 private:
  // Literal names are looked up in a set, because a checkpoint lists each of its files.
  std::set<std::string> names_;
  std::vector<std::string> wildcards_;
};

// The pattern that matches only `path`.
std::string literal_pattern(std::string_view path);

struct PathFilter {
  std::vector<std::string> include;  // Empty means all files.
  std::vector<std::string> exclude;
};

class PathMatcher {
 public:
  explicit PathMatcher(const PathFilter& filter) : include_(filter.include), exclude_(filter.exclude) {}

  bool admits(const std::string& path) const {
    return (include_.empty() || include_.match(path)) && !exclude_.match(path);
  }
  bool excludes_all_in(const std::string& folder) const { return exclude_.match_all_in(folder); }

 private:
  Patterns include_;
  Patterns exclude_;
};

}  // namespace zrun::hub
