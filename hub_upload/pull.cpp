#include "hub_upload/pull.h"

#include <map>
#include <string>

#include "core/file_lock.h"
#include "core/file_operations.h"
#include "core/file_system.h"
#include "core/folder_claim.h"
#include "core/hash.h"
#include "core/json.h"
#include "hub_upload/api/digests.h"
#include "hub_upload/down/downloads.h"

namespace zrun::hub {
namespace {

// Records which files are unchanged since a pull wrote them. Only those may be replaced without --overwrite.
class PulledFiles {
 public:
  // A record that is missing or damaged lists nothing.
  PulledFiles(Path folder, Path record) : folder_(std::move(folder)), record_(std::move(record)) {
    try {
      const Json saved = read_json_object(record_, gibi);
      if (saved.at("format_version") == 1) saved.at("files").get_to(stamps_);
    } catch (const InputError&) {
      stamps_.clear();
    } catch (const Json::exception&) {
      stamps_.clear();
    }
  }

  bool is_unchanged(const std::string& path_in_repo) const {
    const auto known = stamps_.find(path_in_repo);
    return known != stamps_.end() && known->second == file_stamp(folder_ / path_in_repo);
  }

  void add(const std::string& path_in_repo) { stamps_[path_in_repo] = file_stamp(folder_ / path_in_repo); }

  void save() const {
    const Json record{{"format_version", 1}, {"files", stamps_}};
    replace_file(local_files(), record_, record.dump() + "\n", record_.string() + ".draft");
  }

 private:
  Path folder_;
  Path record_;
  std::map<std::string, std::string> stamps_;
};

// The official client keeps its metadata here too, so uploads already ignore this folder.
Path work_folder(const Path& folder) { return folder / ".cache/huggingface/zrun"; }

std::string partial_name(const std::string& path, const RemoteFile& remote) {
  return to_hex(sha256(path)) + "-" + content_id(remote);
}

// Partial downloads of another version of a file would otherwise stay on disk for ever.
void remove_outdated_partials(const Path& folder, const std::vector<Download>& downloads) {
  const auto path_part = [](const std::string& name) { return name.substr(0, name.find('-')); };
  std::map<std::string, std::string> wanted;
  for (const Download& download : downloads) {
    const std::string name = download.partial_stem.filename().string();
    wanted[path_part(name)] = name;
  }
  for (const std::string& name : local_files().list(work_folder(folder))) {
    const auto current = wanted.find(path_part(name));
    if (current != wanted.end() && !name.starts_with(current->second)) {
      local_files().remove_all(work_folder(folder) / name);
    }
  }
}

std::vector<Download> plan_downloads(const Repo& repo, const PullOptions& options, const std::string& commit,
                                     const Stop& stop) {
  const PathMatcher wanted(options.filter);
  std::vector<Download> downloads;
  for (const auto& [path, remote] : list_for_download(repo, commit, stop)) {
    if (!wanted.admits(path)) continue;
    require_digest(repo, path, remote);
    const Path target = options.folder / path;
    std::error_code unreachable;
    if (std::filesystem::is_directory(target, unreachable)) {
      throw InputError("{} is a folder, and {} has a file there; move it away", target.string(),
                       repo.id().name);
    }
    downloads.push_back(
        {commit, path, remote, work_folder(options.folder) / partial_name(path, remote), target});
  }
  if (downloads.empty()) {
    throw InputError("{} has no file that matches --include and --exclude", repo.id().name);
  }
  return downloads;
}

// Returns the files that are missing or have different content.
std::vector<Download> still_needed(ProgressTracker& tracker, const std::vector<Download>& downloads,
                                   PulledFiles& pulled, const Stop& stop) {
  std::vector<char> is_there(downloads.size());
  parallel_for(downloads.size(), downloads_at_once, stop, [&](size_t index, const Stop& file_stop) {
    const Download& download = downloads[index];
    if (!local_files().exists(download.target)) return;
    ProgressTracker::Entry progress(tracker, download.path_in_repo, download.remote.size);
    const std::unique_ptr<File> file = local_files().open(download.target, OpenMode::read);
    is_there[index] = has_content(*file, download.remote, progress, file_stop) ? 1 : 0;
  });
  std::vector<Download> needed;
  for (size_t index = 0; index < downloads.size(); ++index) {
    if (is_there[index] == 0) {
      needed.push_back(downloads[index]);
    } else {
      pulled.add(downloads[index].path_in_repo);  // The Hub has it, so replacing it later loses nothing.
    }
  }
  return needed;
}

void check_replacements(ProgressTracker& tracker, const std::vector<Download>& needed,
                        const PulledFiles& pulled, const PullOptions& options) {
  std::vector<Path> replaced;
  std::vector<Path> foreign;
  for (const Download& download : needed) {
    if (!local_files().exists(download.target)) continue;
    replaced.push_back(download.target);
    if (!pulled.is_unchanged(download.path_in_repo)) foreign.push_back(download.target);
  }
  if (!foreign.empty() && !options.overwrite && !options.is_into_own_folder) {
    throw InputError(
        "{} differs from the Hub's copy, and has local changes{}; pull into another folder, leave it out "
        "with --exclude, or replace it with --overwrite",
        printable_line(foreign.front().string()),
        foreign.size() > 1 ? fmt::format(" (like {})", format_count(std::ssize(foreign) - 1, "other file"))
                           : "");
  }
  for (const Path& path : replaced) {
    tracker.notify(
        fmt::format("{} differs from the Hub's copy, which will replace it", printable_line(path.string())));
  }
}

// A job's output_dir may be the folder itself, lie above it, or be one of those that the pull writes into.
std::unique_ptr<FolderClaim> claim_folder(const Path& folder, const std::vector<Download>& downloads,
                                          ProgressTracker& tracker) {
  const ClaimOptions options{.notify = [&](const Message& message) { tracker.notify(message); }};
  const auto refuse = [](const Path& taken) {
    throw InputError("a job is writing to {}; wait for it, or pull into another folder", taken.string());
  };
  std::unique_ptr<FolderClaim> claim = FolderClaim::try_for(folder, options);
  if (!claim) refuse(folder);
  const Path own = std::filesystem::canonical(folder);
  std::set<Path> seen{own};
  const auto check_from = [&](Path place) {
    for (; seen.insert(place).second; place = place.parent_path()) {
      if (FolderClaim::is_taken(place, options)) refuse(place);
    }
  };
  check_from(own.parent_path());
  for (const Download& download : downloads) check_from((own / download.path_in_repo).parent_path());
  return claim;
}

PullResult pull_files(const Repo& repo, const PullOptions& options, const Stop& stop) {
  HubSession& session = repo.session();
  const std::string commit = repo.revision(options.revision, stop).commit;
  const std::vector<Download> all = plan_downloads(repo, options, commit, stop);

  local_files().make_folders(work_folder(options.folder));
  const std::optional<FileLock> lock = FileLock::try_for(work_folder(options.folder) / "lock");
  if (!lock) {
    throw Error(
        ExitStatus::try_again,
        fmt::format("another download into {} is running; wait for it, or end it", options.folder.string()));
  }
  const std::unique_ptr<FolderClaim> claim =
      options.is_into_own_folder ? nullptr : claim_folder(options.folder, all, session.tracker());
  remove_outdated_partials(options.folder, all);
  session.tracker().set_phase("checking");
  PulledFiles pulled(options.folder, work_folder(options.folder) / "pulled.json");
  const std::vector<Download> needed = still_needed(session.tracker(), all, pulled, stop);
  check_replacements(session.tracker(), needed, pulled, options);
  std::mutex recording;
  try {
    fetch_all(session.tracker(), needed, options.folder, options.disk_space_advice, stop,
              [&](const Download& download, ProgressTracker::Entry& progress, const Stop& file_stop) {
                download_file(repo, download, progress, file_stop);
                const std::scoped_lock one_at_a_time(recording);
                pulled.add(download.path_in_repo);
              });
  } catch (...) {
    try {
      pulled.save();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure says more.
    }
    throw;
  }
  pulled.save();
  return {commit, std::ssize(needed), std::ssize(all) - std::ssize(needed), session.moved_bytes()};
}

}  // namespace

PullResult pull(const HubSettings& settings, const PullOptions& options, const Observer& observer) {
  require_valid(options.repo, options.revision);
  refuse_url(options.folder, "the folder to download into");
  return with_repo(for_reading(settings), options.repo, observer,
                   [&](const Repo& repo, const Stop& stop) { return pull_files(repo, options, stop); });
}

Snapshot take_snapshot(const HubSettings& settings, const RepoId& repo_id, const std::string& revision,
                       const std::vector<std::string_view>& text_paths, const Observer& observer) {
  constexpr int64_t max_text_bytes = 4 * mebi;
  require_valid(repo_id, revision);
  return with_repo(settings, repo_id, observer, [&](const Repo& repo, const Stop& stop) {
    Snapshot snapshot{repo.revision(revision, stop).commit};
    snapshot.files = list_for_download(repo, snapshot.commit, stop);
    for (const std::string_view path : text_paths) {
      const auto file = snapshot.files.find(std::string(path));
      if (file == snapshot.files.end() || file->second.size > max_text_bytes) continue;
      snapshot.texts[file->first] = repo.read_small_file(snapshot.commit, file->first, stop);
    }
    return snapshot;
  });
}

}  // namespace zrun::hub
