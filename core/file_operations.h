#pragma once

#include "core/error.h"
#include "core/file_system.h"

namespace zrun {

// By any name or link. False if either is missing.
inline bool is_same_folder(const Path& first, const Path& second) {
  std::error_code missing;
  return std::filesystem::equivalent(first, second, missing);
}

// On the disk that `folder` is on, or would be made on.
inline std::optional<int64_t> free_bytes_for(FileSystem& files, const Path& folder) {
  Path existing = std::filesystem::absolute(folder);
  while (!files.exists(existing) && existing.has_relative_path()) existing = existing.parent_path();
  return files.free_bytes(existing);
}

// Readers see the old contents or the new. It writes to `draft` first, which must be on the same disk.
inline void replace_file(FileSystem& files, const Path& path, std::string_view contents, const Path& draft) {
  try {
    write_file(files, draft, contents);
    files.rename(draft, path);
  } catch (const Error&) {
    files.remove_all(draft);
    throw;
  }
}

}  // namespace zrun
