#pragma once

#include <string>
#include <vector>

#include "hub_upload/api/progress_board.h"
#include "hub_upload/api/repo.h"
#include "hub_upload/api/settings.h"

namespace zrun::hub {

// One commit of a model or dataset in the standard Hugging Face cache, which the official client reads and
// fills too.
class CachedRepo {
 public:
  // Asks the Hub for the newest commit. Offline, or if that fails for any reason, it takes the cached one.
  static CachedRepo resolve(const HubSettings& settings, const RepoId& repo, const std::string& revision,
                            const Observer& observer);

  // So that all ranks of a job use one commit, and only one asks for it.
  std::string serialize() const;
  static CachedRepo parse(const HubSettings& settings, std::string_view serialized);

  const std::string& name() const { return repo_.name; }
  // Holds the files that have been fetched.
  Path folder() const { return root() / "snapshots" / commit_; }
  bool has(const std::string& path) const { return listing_.contains(path); }

  std::vector<std::string> paths() const;

  // Gets those of `paths` that the repository has and the cache lacks. Processes that share a cache take
  // turns, so each file is fetched once.
  void fetch(const std::vector<std::string>& paths, const Observer& observer) const;

 private:
  CachedRepo(const HubSettings& settings, RepoId repo, std::string revision);

  std::string folder_name() const;
  Path root() const { return settings_.cache_folder / folder_name(); }
  bool take_cached_commit();
  void fetch_missing(const std::vector<std::string>& paths, ProgressBoard& board, const Stop& stop) const;
  void link_into_snapshot(const std::string& path) const;

  HubSettings settings_;
  RepoId repo_;
  std::string revision_;
  std::string commit_;
  Listing listing_;
};

}  // namespace zrun::hub
