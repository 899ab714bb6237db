#include "hub_upload/up/commit_limits.h"

#include <ranges>

namespace zrun::hub {
namespace {

// From the Hub's documentation of its storage limits.
constexpr int64_t max_entries_per_folder = 10'000;
constexpr int64_t max_large_files_per_commit = 25'000;
constexpr int64_t max_inline_bytes_per_commit = 1'000'000'000;

// The result keeps its trailing slash, so the top folder is the empty string. `path` may be such a folder.
std::string_view folder_of(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  return path.substr(0, path.rfind('/') + 1);
}

// The paths must outlive it.
class FolderSizes {
 public:
  void add(std::string_view path) {
    for (; !path.empty() && entries_.insert(path).second; path = folder_of(path)) ++sizes_[folder_of(path)];
  }

  bool has(std::string_view entry) const { return entries_.contains(entry); }

  // The innermost folder above `path` that has too many entries, and their number.
  std::optional<std::pair<std::string_view, int64_t>> overfull_above(std::string_view path) const {
    for (; !path.empty(); path = folder_of(path)) {
      const auto found = sizes_.find(folder_of(path));
      if (found != sizes_.end() && found->second > max_entries_per_folder) return *found;
    }
    return std::nullopt;
  }

 private:
  std::set<std::string_view> entries_;
  std::map<std::string_view, int64_t> sizes_;
};

class CheckpointFolders {
 public:
  explicit CheckpointFolders(std::span<const Item> items) {
    for (const Item& item : items) note(item.source.path_in_repo);
  }

  void note(std::string_view path) {
    if (path.substr(folder_of(path).size()) == manifest_name) folders_.insert(folder_of(path));
  }

  std::optional<std::string_view> around(std::string_view path) const {
    for (; !path.empty(); path = folder_of(path)) {
      if (folders_.contains(folder_of(path))) return folder_of(path);
    }
    return std::nullopt;
  }

 private:
  std::set<std::string_view> folders_;
};

// These files are committed together, because a mix from two models would load without an error.
bool is_part_of_model(std::string_view path) {
  static const Patterns names(
      {"*model*.safetensors", "*model*.bin", "*.index.json", "*config.json", "tokenizer*"});
  return names.match(std::string(path.substr(folder_of(path).size())));
}

int64_t inline_bytes(const Changes& changes) {
  int64_t bytes = 0;
  for (const Item* item : changes.writes) {
    bytes += item->kind == Item::Kind::small ? item->source.stamp.size : 0;
  }
  return bytes;
}

void require_one_commit_holds(const Changes& changes, std::string_view folder) {
  const int64_t large_files = std::ranges::count(changes.writes, Item::Kind::large, &Item::kind);
  if (large_files <= max_large_files_per_commit && inline_bytes(changes) <= max_inline_bytes_per_commit) {
    return;
  }
  throw InputError(
      "{} must arrive in one commit, but has {} and {} of small ones, and the Hub takes {} and 1 GB; nothing "
      "was sent. Put small files in archives, or leave some out with --exclude",
      folder.empty() ? "this upload" : "the checkpoint " + in_quotes(folder),
      format_count(large_files, "large file"), format_bytes(inline_bytes(changes)),
      format_count(max_large_files_per_commit));
}

// Whether a file that is written takes the place of `path`'s folder, or a folder takes the place of `path`.
bool is_in_the_way(const std::string& path, const FolderSizes& written) {
  for (std::string_view folder = folder_of(path); !folder.empty(); folder = folder_of(folder)) {
    if (written.has(folder.substr(0, folder.size() - 1))) return true;
  }
  return written.has(path + "/");
}

}  // namespace

void require_within_limits(std::span<const Item> items, const std::vector<std::string>& remote_paths,
                           const Selection& selection, bool is_indivisible) {
  FolderSizes sizes;
  for (const std::string& path : remote_paths) {
    if (!selection.deletes(path)) sizes.add(path);
  }
  std::vector<const Item*> added;
  for (const Item& item : items) {
    if (item.kind == Item::Kind::ignored || !item.remote_id.empty()) continue;
    sizes.add(item.source.path_in_repo);
    added.push_back(&item);
  }
  const CheckpointFolders checkpoints(items);
  std::map<std::string_view, Changes> together;
  for (const Item* item : added) {
    if (const auto overfull = sizes.overfull_above(item->source.path_in_repo)) {
      throw InputError(
          "{} would have {} entries, and the Hub allows {} in a folder, so nothing was sent; spread them "
          "over "
          "subfolders, or put them in archives",
          overfull->first.empty() ? "the top of the repository" : in_quotes(overfull->first),
          format_count(overfull->second), format_count(max_entries_per_folder));
    }
    const std::optional<std::string_view> folder =
        is_indivisible ? "" : checkpoints.around(item->source.path_in_repo);
    if (folder) together[*folder].writes.push_back(item);
  }
  for (const auto& [folder, changes] : together) require_one_commit_holds(changes, folder);
}

std::deque<Changes> divide(const Changes& changes, std::span<const Item> items, const Listing& before) {
  // Files outside the checkpoints may point to them, so they follow.
  enum class Stage { rules, making_room, checkpoints, other_files, deletions };
  struct Set {
    Stage stage = Stage::deletions;
    Changes changes;
  };
  CheckpointFolders checkpoints(items);
  FolderSizes written;
  FolderSizes fullest;
  for (const std::string& path : std::views::keys(before)) {
    checkpoints.note(path);
    fullest.add(path);
  }
  std::map<std::string_view, Set> by_name;
  const auto set_for = [&](std::string_view path, Stage stage) -> Changes& {
    Set& set = by_name[checkpoints.around(path).value_or(is_part_of_model(path) ? folder_of(path) : path)];
    set.stage = std::min(set.stage, stage);
    return set.changes;
  };
  for (const Item* item : changes.writes) {
    const std::string& path = item->source.path_in_repo;
    written.add(path);
    fullest.add(path);
    const Stage stage = checkpoints.around(path) ? Stage::checkpoints : Stage::other_files;
    // The Hub adds to .gitattributes with each commit, and ours would undo that.
    set_for(path, path == attributes_name || path == ".gitignore" ? Stage::rules : stage)
        .writes.push_back(item);
  }
  for (const std::string& path : changes.deletions) {
    const bool makes_room = is_in_the_way(path, written) || fullest.overfull_above(path);
    set_for(path, makes_room ? Stage::making_room : Stage::deletions).deletions.push_back(path);
  }
  std::multimap<Stage, Changes*> ordered;
  for (Set& set : std::views::values(by_name)) ordered.emplace(set.stage, &set.changes);
  std::deque<Changes> sets;
  for (Changes* set : std::views::values(ordered)) sets.push_back(std::move(*set));
  return sets;
}

Changes take_part(std::deque<Changes>& sets, int64_t max_files) {
  Changes part;
  for (int64_t bytes = 0; !sets.empty(); sets.pop_front()) {
    const Changes& next = sets.front();
    bytes += inline_bytes(next);
    if (!part.empty() && (part.size() + next.size() > max_files || bytes > usual_bytes_per_commit)) break;
    part.writes.insert(part.writes.end(), next.writes.begin(), next.writes.end());
    part.deletions.insert(part.deletions.end(), next.deletions.begin(), next.deletions.end());
  }
  return part;
}

}  // namespace zrun::hub
