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
    int64_t value = 0;  // A negative one counts from the end.
    bool is_percent = false;
  };

  std::string text = "train";
  std::string name = "train";
  std::optional<Bound> from;
  std::optional<Bound> to;

  bool is_sliced() const { return from || to; }
  // The rows that it keeps. It asks how many there are only if that matters.
  Range rows(const std::function<int64_t()>& count_rows) const;
};

// The terms of, say, "train[:10%] + test[-50:]". Nothing if that is not its form.
std::optional<std::vector<Split>> parse_splits(std::string_view text);

// Whether all of a path matches, with the wildcards of paths_matching.
bool matches_path_pattern(const std::string& path, const std::string& pattern);

// A pattern has * and ? inside a name, and ** across folders. It also matches the path that is spelled like
// it.
std::vector<std::string> paths_matching(const std::vector<std::string>& sorted_paths,
                                        const std::string& pattern);

}  // namespace zrun
