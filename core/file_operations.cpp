#include "core/file_operations.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/text.h"

namespace zrun {

bool is_same_folder(const Path& first, const Path& second) {
  std::error_code missing;
  return std::filesystem::equivalent(first, second, missing);
}

std::vector<std::string> files_under(const Path& folder) {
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

std::string read_head(const File& file, int64_t bytes) {
  return file.read_string(0, std::min(file.size(), bytes));
}

void refuse_lfs_pointer(std::string_view head, const Path& path) {
  if (!head.starts_with("version https://git-lfs.github.com/spec/")) return;
  throw InputError(
      "{} is a Git LFS pointer, not the data; run 'git lfs pull' in its repository, or download the file "
      "itself",
      path.string());
}

std::optional<int64_t> free_bytes_for(FileSystem& files, const Path& folder) {
  Path existing = std::filesystem::absolute(folder);
  while (!files.exists(existing) && existing.has_relative_path()) existing = existing.parent_path();
  return files.free_bytes(existing);
}

std::optional<std::string> space_shortage(FileSystem& files, const Path& folder, int64_t needed_bytes,
                                          std::string_view purpose) {
  const std::optional<int64_t> available = free_bytes_for(files, folder);
  if (!available || *available >= needed_bytes) return std::nullopt;
  return fmt::format("{} needs {}, but the disk of {} has {} free ({} short)", purpose,
                     format_bytes(needed_bytes), printable_line(folder.string()), format_bytes(*available),
                     format_bytes(needed_bytes - *available));
}

void require_space(FileSystem& files, const Path& folder, int64_t needed_bytes, std::string_view purpose,
                   std::string_view alternative) {
  if (const std::optional<std::string> shortage = space_shortage(files, folder, needed_bytes, purpose)) {
    throw SystemError("{}; free some space{}{}", *shortage, alternative.empty() ? "" : ", or ", alternative);
  }
}

void replace_file(FileSystem& files, const Path& path, std::string_view contents, const Path& draft) {
  try {
    write_file(files, draft, contents);
    files.rename(draft, path);
  } catch (const Error&) {
    files.remove_all(draft);
    throw;
  }
}

void publish_folder(FileSystem& files, const Path& staged, const Path& target) {
  files.sync_folder(staged);
  files.rename(staged, target);  // Fails if the target holds anything.
  try {
    files.sync_folder(target.has_parent_path() ? target.parent_path() : ".");
  } catch (const Error&) {
    files.rename(target, staged);  // The rename might not survive a power loss, so nothing may rely on it.
    throw;
  }
}

void move_entries(FileSystem& files, const Path& from, const Path& to, std::span<const std::string> names) {
  for (const std::string& name : names) files.rename(from / name, to / name);
  files.sync_folder(to);
}

}  // namespace zrun
