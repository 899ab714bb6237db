#include "hub_upload/snapshot.h"

#include "hub_upload/down/downloads.h"

namespace zrun::hub {

Snapshot take_snapshot(const HubSettings& settings, const RepoId& repo_id, const std::string& revision,
                       const std::vector<std::string_view>& text_paths, const Observer& observer) {
  constexpr int64_t max_text_bytes = 4 * mebi;
  require_valid(repo_id, revision);
  ProgressBoard board;
  Snapshot snapshot;
  board.relay(observer, [&](const Stop& stop) {
    Link link(settings, board);
    const Repo repo(link, repo_id);
    snapshot.commit = repo.revision(revision, stop).commit;
    snapshot.files = list_for_download(repo, snapshot.commit, stop);
    for (const std::string_view path : text_paths) {
      const auto file = snapshot.files.find(std::string(path));
      if (file == snapshot.files.end() || file->second.size > max_text_bytes) continue;
      snapshot.texts[file->first] = repo.read_small_file(snapshot.commit, file->first, stop);
    }
  });
  return snapshot;
}

}  // namespace zrun::hub
