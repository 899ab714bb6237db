#include "checkpoint/staged_folder.h"

#include <map>

#include "checkpoint/model_files.h"
#include "core/error.h"
#include "core/file_operations.h"
#include "core/text.h"

namespace zrun::tools {
namespace {

constexpr std::string_view staging_suffix = ".zckpt-incomplete";
constexpr std::string_view claim_suffix = ".zckpt";

Path without_final_slash(Path path) {
  while (path.has_relative_path() && path.has_parent_path() &&
         (!path.has_filename() || path.filename() == ".")) {
    path = path.parent_path();
  }
  return path;
}

void require_empty(FileSystem& files, const Path& target) {
  if (!files.exists(target / ".")) {
    throw InputError("{} exists and is not a folder; name a new or empty folder",
                     printable_line(target.string()));
  }
  for (const std::string& name : files.list(target)) {
    if (name == staging_suffix || FolderClaim::is_own_file(name, claim_suffix) || name == "lost+found") {
      continue;
    }
    throw InputError("{} is not empty: it holds {}; name a new or empty folder",
                     printable_line(target.string()), in_quotes(name));
  }
}

// Readers start from these files, so they move in last.
int arrival_order(const std::string& name) {
  if (is_config_file(name) || name == "latest") return 2;
  return name == weights_index_name || name == single_weights_name ? 1 : 0;
}

}  // namespace

StagedFolder::StagedFolder(FileSystem& files, const Path& target)
    : files_(files), target_(without_final_slash(target)), is_inside_(files.exists(target_)) {
  if (target_.empty()) throw InputError("the folder to export into has an empty name; '.' is this one");
  refuse_url(target_, "the folder to export into");
  if (is_inside_) require_empty(files_, target_);
  const Path home = is_inside_ ? target_ : (target_.has_parent_path() ? target_.parent_path() : ".");
  constexpr size_t longest_stem_bytes = 200;  // Leaves room for a suffix in a file's name.
  const std::string stem = is_inside_ ? "" : "." + target_.filename().string().substr(0, longest_stem_bytes);
  staging_ = home / (stem + std::string(staging_suffix));

  files_.make_folders(home);
  claim_ = FolderClaim::try_for(home, {.stem = stem + std::string(claim_suffix)});
  if (!claim_) {
    throw InputError("another export is writing {}; wait for it, or name another folder",
                     printable_line(target_.string()));
  }
  files_.remove_all(staging_);
  files_.make_folders(staging_);
}

StagedFolder::~StagedFolder() {
  try {
    files_.remove_all(staging_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next export to this target removes it.
  }
}

void StagedFolder::require_space(int64_t needed_bytes) const {
  zrun::require_space(files_, target_, needed_bytes, "the export", "export to another disk");
}

void StagedFolder::publish() {
  if (!is_inside_) return publish_folder(files_, staging_, target_);
  files_.sync_folder(staging_);
  require_empty(files_, target_);
  std::map<int, std::vector<std::string>> by_arrival;
  for (const std::string& name : files_.list(staging_)) by_arrival[arrival_order(name)].push_back(name);
  for (const auto& [order, names] : by_arrival) move_entries(files_, staging_, target_, names);
}

}  // namespace zrun::tools
