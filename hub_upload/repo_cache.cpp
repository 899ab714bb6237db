#include "hub_upload/repo_cache.h"

#include <ranges>

#include "core/file_lock.h"
#include "core/file_operations.h"
#include "hub_upload/down/downloads.h"
#include "hub_upload/pull.h"

namespace zrun::hub {
namespace {

constexpr int64_t tree_format_version = 1;
constexpr int64_t max_tree_bytes = 256 * mebi;

// The official client keeps a commit's listing in trees/COMMIT.json. Offline, only that listing tells a
// complete copy from a partial one. Returns nothing if the file is missing, damaged or of another version.
std::optional<std::set<std::string>> paths_in_cached_tree(const Path& file) {
  Json tree;
  try {
    tree = read_json_object(file, max_tree_bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
  const Json& files = member(tree, "files");
  if (member(tree, "format_version") != tree_format_version || !files.is_object()) return std::nullopt;
  std::set<std::string> paths;
  for (const auto& entry : files.items()) paths.insert(entry.key());
  return paths;
}

std::string cached_tree_text(const Listing& listing) {
  Json files = Json::object();
  for (const auto& [path, file] : listing) {
    Json& entry = files[path] = {{"size", file.size}, {"blob_id", file.blob_id}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
  }
  return Json{{"format_version", tree_format_version}, {"files", files}}.dump();
}

namespace fs = std::filesystem;

// A run that has a cached copy should not wait long for a newer one.
constexpr double timeout_with_cached_copy_s = 10;

FileLock wait_for_lock(const Path& path, const Stop& stop) {
  for (;; sleep_for(0.1, stop)) {
    if (std::optional<FileLock> lock = FileLock::try_for(path)) return std::move(*lock);
  }
}

}  // namespace

CachedRepo::CachedRepo(const HubSettings& settings, RepoId repo, std::string revision)
    : settings_(for_reading(settings)), repo_(std::move(repo)), revision_(std::move(revision)) {}

std::string CachedRepo::folder_name() const {
  return repo_.type + "s--" + std::string(name()).replace(name().find('/'), 1, "--");
}

int64_t CachedRepo::size_of(const std::string& path) const {
  const RemoteFile& remote = listing_.at(path);
  return content_id(remote).empty() ? local_files().open(folder() / path, OpenMode::read)->size()
                                    : remote.size;
}

CachedRepo CachedRepo::in_cache_folder(const Path& cache_folder) const {
  CachedRepo moved = *this;
  moved.settings_.cache_folder = cache_folder;
  return moved;
}

std::vector<std::string> CachedRepo::paths() const {
  const auto names = std::views::keys(listing_);
  std::set<std::string> all = uncached_.value_or(std::set<std::string>());
  all.insert(names.begin(), names.end());
  return {all.begin(), all.end()};
}

void CachedRepo::require_if_in_repo(const std::string& path, std::string_view other_advice) const {
  if (has(path) || (uncached_ && !uncached_->contains(path))) return;
  throw InputError(
      "the cached copy of {} in {} lacks {}; to fetch it, {}{}", name(), folder().string(), in_quotes(path),
      settings_.offline ? "unset HF_HUB_OFFLINE" : "run again when the Hub serves the repository",
      other_advice);
}

bool CachedRepo::take_cached_commit() {
  const Path reference = root() / "refs" / revision_;
  commit_ = local_files().exists(reference) ? std::string(trim(read_file(local_files(), reference, kibi)))
                                            : revision_;
  if (!is_git_id(commit_)) return false;
  for (const std::string& path : files_under(folder())) listing_[path] = {};
  return !listing_.empty();
}

void CachedRepo::find_uncached_files() {
  uncached_ = paths_in_cached_tree(tree_file());
  if (uncached_) std::erase_if(*uncached_, [&](const std::string& path) { return has(path); });
}

CachedRepo CachedRepo::resolve(const HubSettings& settings, const RepoId& repo_id,
                               const std::string& revision, const Observer& observer) {
  require_valid(repo_id, revision);
  CachedRepo cached(settings, repo_id, revision);
  const bool has_copy = cached.take_cached_commit();
  if (has_copy && settings.offline) {
    cached.find_uncached_files();
    return cached;
  }
  Observer with_timeout = observer;
  with_timeout.progress = [&, deadline_s =
                                  now_s() + timeout_with_cached_copy_s](const TransferProgress& progress) {
    if (has_copy && now_s() > deadline_s) throw SystemError("the Hub has not answered");
    observer.progress(progress);
  };
  try {
    CachedRepo newest(settings, repo_id, revision);
    Snapshot snapshot = take_snapshot(newest.settings_, repo_id, revision, {}, with_timeout);
    newest.commit_ = std::move(snapshot.commit);
    newest.listing_ = std::move(snapshot.files);
    newest.uncached_.emplace();
    return newest;
  } catch (const Error& error) {
    if (!has_copy || observer.stop.stop_requested()) throw;
    observer.notify(note("using the cached copy of {}; {}", repo_id.name, error.what()));
  }
  cached.find_uncached_files();
  return cached;
}

std::string CachedRepo::serialize() const {
  Json files = Json::object();
  for (const auto& [path, file] : listing_) files[path] = Json::array({file.size, file.blob_id, file.sha256});
  Json fields{
      {"name", name()}, {"type", repo_.type}, {"revision", revision_}, {"commit", commit_}, {"files", files}};
  if (uncached_) fields["uncached"] = *uncached_;
  return fields.dump(-1, ' ', false, Json::error_handler_t::replace);
}

CachedRepo CachedRepo::parse(const HubSettings& settings, std::string_view serialized) {
  const Json fields = Json::parse(serialized);
  CachedRepo cached(settings, {fields["name"], fields["type"]}, fields["revision"]);
  cached.commit_ = fields["commit"];
  for (const auto& [path, file] : fields["files"].items()) {
    cached.listing_[path] = {file[0], file[1], file[2]};
  }
  if (fields.contains("uncached")) cached.uncached_ = fields["uncached"].get<std::set<std::string>>();
  return cached;
}

void CachedRepo::fetch(const std::vector<std::string>& paths, const Observer& observer) const {
  const auto is_missing = [&](const std::string& path) {
    return has(path) && !local_files().exists(folder() / path);
  };
  if (std::ranges::none_of(paths, is_missing)) return;  // A complete cache may be read-only.
  ProgressTracker tracker;
  tracker.run(observer, [&](const Stop& stop) {
    local_files().make_folders(locks());
    tracker.set_phase(waiting_phase);
    const FileLock repo_lock = wait_for_lock(locks() / "zrun.lock", stop);
    std::vector<std::string> missing;
    std::ranges::copy_if(paths, std::back_inserter(missing), is_missing);
    if (!missing.empty()) fetch_missing(missing, tracker, stop);
  });
}

void CachedRepo::fetch_missing(const std::vector<std::string>& paths, ProgressTracker& tracker,
                               const Stop& stop) const {
  HubSession session(settings_, tracker);
  const Repo repo(session, repo_);
  std::vector<Download> downloads;
  std::set<Path> blobs;
  for (const std::string& path : paths) {
    const RemoteFile& remote = listing_.at(path);
    if (content_id(remote).empty()) {
      throw InputError(
          "the job uses a cached copy of {}, and the cache {} lacks its {}; copy the cache to this host",
          name(), settings_.cache_folder.string(), path);
    }
    require_digest(repo, path, remote);
    const Path blob = root() / "blobs" / content_id(remote);
    if (blobs.insert(blob).second && !local_files().exists(blob)) {
      downloads.push_back({commit_, path, remote, blob, blob});
    }
  }
  fetch_all(tracker, downloads, settings_.cache_folder, "set HF_HOME to a folder on a larger disk", stop,
            [&](const Download& download, ProgressTracker::Entry& progress, const Stop& file_stop) {
              // The lock that the official client takes.
              const FileLock lock =
                  wait_for_lock(locks() / (content_id(download.remote) + ".lock"), file_stop);
              if (!local_files().exists(download.target)) download_file(repo, download, progress, file_stop);
            });
  for (const std::string& path : paths) link_into_snapshot(path);

  // Models get no listing, because with one the official client rejects, offline, a copy that lacks the files
  // which training does not need.
  if (repo_.type == "dataset" && !local_files().exists(tree_file()) &&
      std::ranges::all_of(std::views::values(listing_), has_digest)) {
    publish(tree_file(), cached_tree_text(listing_));
  }

  // An offline run uses the commit that this file names, so it keeps naming the older commit until the new
  // one has weights or data.
  const Path reference = root() / "refs" / revision_;
  const auto is_content = [&](const std::string& path) {
    return repo_.type == "dataset" ? path != "README.md" : path.ends_with(".safetensors");
  };
  if (revision_ == commit_ || (local_files().exists(reference) && std::ranges::none_of(paths, is_content))) {
    return;
  }
  publish(reference, commit_);
}

// The temporary file is outside refs/, where the official client treats every file as a branch.
void CachedRepo::publish(const Path& file, std::string_view text) const {
  local_files().make_folders(file.parent_path());
  replace_file(local_files(), file, text, root() / ".zrun-main");
}

void CachedRepo::link_into_snapshot(const std::string& path) const {
  const Path blob = root() / "blobs" / content_id(listing_.at(path));
  const Path pointer = folder() / path;
  local_files().make_folders(pointer.parent_path());
  std::error_code error;
  fs::remove(pointer, error);  // It may be a link whose blob was deleted.
  fs::create_symlink(blob.lexically_relative(pointer.parent_path()), pointer, error);
  // On a file system without links, the snapshot holds the file itself.
  if (error && !local_files().exists(pointer)) local_files().rename(blob, pointer);
}

}  // namespace zrun::hub
