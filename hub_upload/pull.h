#pragma once

#include "hub_upload/api/names.h"
#include "hub_upload/api/patterns.h"
#include "hub_upload/api/progress_tracker.h"
#include "hub_upload/api/repo.h"
#include "hub_upload/api/settings.h"

namespace zrun::hub {

struct PullOptions {
  RepoId repo;
  std::string revision = "main";
  Path folder;
  PathFilter filter;
  bool overwrite = false;  // Also replace files that no pull has written.
  // Set this for a private subfolder of a folder that the caller has already claimed.
  bool is_into_own_folder = false;
  // The advice in the error about a full disk.
  std::string disk_space_advice = "use --include";
};

struct PullResult {
  std::string commit;
  int64_t fetched_files = 0;
  int64_t unchanged_files = 0;
  int64_t received_bytes = 0;
};

// Downloads the files of one commit into the folder, and checks each against its digest. Other files stay. It
// refuses a folder that a job is writing to. After any interruption, calling it again resumes the download.
PullResult pull(const HubSettings& settings, const PullOptions& options, const Observer& observer);

// The files of a repository at one commit.
struct Snapshot {
  std::string commit;
  Listing files;
  // The contents of the requested files, except those that are missing or too large.
  std::map<std::string, std::string> texts;

  std::string text(std::string_view path) const {
    const auto found = texts.find(std::string(path));
    return found == texts.end() ? "" : found->second;
  }
};

Snapshot take_snapshot(const HubSettings& settings, const RepoId& repo_id, const std::string& revision,
                       const std::vector<std::string_view>& text_paths, const Observer& observer);

}  // namespace zrun::hub
