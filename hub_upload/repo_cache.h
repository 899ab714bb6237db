#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "hub_upload/api/progress_tracker.h"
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

  // One rank resolves the commit and sends it to the others, so that all ranks use the same commit.
  std::string serialize() const;
  static CachedRepo parse(const HubSettings& settings, std::string_view serialized);

  const std::string& name() const { return repo_.name; }
  // Holds the files that have been fetched.
  Path folder() const { return root() / "snapshots" / commit_; }
  bool has(const std::string& path) const { return listing_.contains(path); }

  // The size of a file that has() finds, whether or not it has been fetched.
  int64_t size_of(const std::string& path) const;

  // The same commit in another cache, for files that should not stay in the standard one.
  CachedRepo in_cache_folder(const Path& cache_folder) const;

  // Includes the files that a cached copy is known to lack.
  std::vector<std::string> paths() const;

  // True if neither the Hub nor the cache gave a listing, so the repository may have more than paths().
  bool may_be_partial() const { return !uncached_; }

  // Throws if the repository has `path`, or may have it, but only a cached copy without it is at hand.
  void require_if_in_repo(const std::string& path, std::string_view other_advice = {}) const;

  // Downloads those of `paths` that the repository has and the cache lacks. Processes that share a cache take
  // a lock, so each file is downloaded once.
  void fetch(const std::vector<std::string>& paths, const Observer& observer) const;

 private:
  CachedRepo(const HubSettings& settings, RepoId repo, std::string revision);

  std::string folder_name() const;
  Path root() const { return settings_.cache_folder / folder_name(); }
  Path locks() const { return settings_.cache_folder / ".locks" / folder_name(); }
  Path tree_file() const { return root() / "trees" / (commit_ + ".json"); }
  bool take_cached_commit();
  void find_uncached_files();
  void fetch_missing(const std::vector<std::string>& paths, ProgressTracker& tracker, const Stop& stop) const;
  void link_into_snapshot(const std::string& path) const;
  void publish(const Path& file, std::string_view text) const;

  HubSettings settings_;
  RepoId repo_;
  std::string revision_;
  std::string commit_;
  Listing listing_;
  std::optional<std::set<std::string>> uncached_;  // The repository's files beyond listing_, if known.
};

}  // namespace zrun::hub
