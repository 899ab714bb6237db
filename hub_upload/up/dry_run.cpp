#include "hub_upload/up/dry_run.h"

#include "hub_upload/up/commit.h"

namespace zrun::hub {

std::vector<FileOutcome> foresee(const Destination& destination, const std::optional<std::string>& commit,
                                 const Selection& selection, std::span<const Item> items, const Stop& stop) {
  const Repo& repo = destination.repo;
  const Listing listing = commit ? repo.list(*commit, stop) : Listing();
  std::vector<FileOutcome> files;
  for (const Item& item : items) {
    const SourceFile& file = item.source;
    ProgressBoard::Line line(repo.link().board(), file.path_in_repo, file.stamp.size);
    const auto remote = listing.find(file.path_in_repo);
    FileAction action = FileAction::added;
    if (item.kind == Item::Kind::ignored) {
      action = FileAction::ignored;
    } else if (commit && remote != listing.end()) {
      const bool same = has_content(*file.open(stop), remote->second, line, stop) ||
                        (remote->first == attributes_name && holds_attributes(repo, *commit, file, stop));
      action = same ? FileAction::unchanged : FileAction::updated;
    }
    files.push_back({file.path_in_repo, file.stamp.size, action});
    line.finish();
  }
  for (const auto& [path, remote] : listing) {
    if (selection.deletes(path)) files.push_back({path, remote.size, FileAction::deleted});
  }
  return files;
}

}  // namespace zrun::hub
