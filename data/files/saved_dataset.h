#pragma once

#include <functional>

#include "core/text.h"
#include "data/source.h"

namespace zrun {

// A local folder or a repository.
struct DatasetFolder {
  std::vector<std::string> paths;                 // Sorted, and relative to the folder.
  std::function<Path(const std::string&)> fetch;  // Returns a local path for one of `paths`.
  Notify notify;

  bool has(const std::string& path) const { return std::ranges::binary_search(paths, path); }
};

// A split's files, in order. Where the `datasets` library's save_to_disk wrote the folder or a part of it,
// its records decide. Elsewhere the files' names do.
std::vector<std::string> files_of_split(const DatasetSource& source, const DatasetFolder& folder);

}  // namespace zrun
