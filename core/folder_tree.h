#pragma once

#include <algorithm>
#include <set>

#include "core/file_system.h"

namespace zrun {

// The sorted paths, from `folder` on, of its files at any depth. It follows links, into each folder once.
inline std::vector<std::string> files_under(const Path& folder) {
  std::vector<std::string> paths;
  std::set<Path> visited;
  std::error_code missing;
  for (std::vector<Path> pending{Path()}; !pending.empty();) {
    const Path inner = pending.back();
    pending.pop_back();
    if (!visited.insert(std::filesystem::canonical(folder / inner, missing)).second) continue;
    for (const std::string& name : local_files().list(folder / inner)) {
      if (std::filesystem::is_directory(folder / inner / name, missing)) pending.push_back(inner / name);
      if (std::filesystem::is_regular_file(folder / inner / name, missing)) paths.push_back(inner / name);
    }
  }
  std::ranges::sort(paths);
  return paths;
}

}  // namespace zrun
