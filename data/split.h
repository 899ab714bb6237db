#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/numbers.h"

// Splits as the `datasets` library names and slices them, and its patterns for their files.
namespace zrun {

struct Split {
  struct Bound {
    int64_t value = 0;  // A negative value counts from the end.
    bool is_percent = false;
  };

  std::string text = "train";
  std::string name = "train";
  std::optional<Bound> from;
  std::optional<Bound> to;

  bool is_sliced() const { return from || to; }
  // Returns the range of rows that the slice keeps. Calls `count_rows` only if the result depends on it.
  Range rows(const std::function<int64_t()>& count_rows) const;
};

// Parses a split such as "train[:10%] + test[-50:]" into its terms. Returns nullopt if it is malformed.
std::optional<std::vector<Split>> parse_splits(std::string_view text);

// Whether all of a path matches, with the wildcards of paths_matching.
bool matches_path_pattern(const std::string& path, const std::string& pattern);

// A pattern has * and ? inside a name, and ** across folders. It also matches the path that is spelled like
// it.
std::vector<std::string> paths_matching(const std::vector<std::string>& sorted_paths,
                                        const std::string& pattern);

}  // namespace zrun
