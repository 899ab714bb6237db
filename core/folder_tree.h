#pragma once

#include <algorithm>

#include "core/file_system.h"

namespace zrun {

// The sorted paths, from `folder` on, of its files and links to files at any depth. None if it is missing.
inline std::vector<std::string> files_under(const Path& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> paths;
  std::error_code missing;
  for (const auto& entry : fs::recursive_directory_iterator(folder, missing)) {
    if (entry.is_regular_file(missing)) paths.push_back(entry.path().lexically_relative(folder));
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace zrun
