#pragma once

#include <string>
#include <vector>

#include "hub_upload/api/names.h"
#include "hub_upload/api/progress_board.h"
#include "hub_upload/api/settings.h"

namespace zrun::hub {

enum class Transport { automatic, xet, lfs };

struct UploadOptions {
  Path source;  // A folder or a file.
  RepoId repo;
  std::string path_in_repo;
  std::string revision = "main";
  // Patterns are matched against paths below `source`, and below `path_in_repo`.
  PathFilter filter;
  std::vector<std::string> delete_patterns;
  std::string commit_message = "Upload with zupload";
  Transport transport = Transport::automatic;
  bool make_public = false;
  bool create_pull_request = false;
  bool dry_run = false;
};

enum class FileAction { added, updated, unchanged, deleted, ignored };

struct FileOutcome {
  std::string path;
  int64_t size = 0;
  FileAction action = FileAction::added;
};

struct UploadResult {
  // That holds the files; empty after a dry run.
  std::string commit;
  bool committed = false;
  // Of the pull request, else of the new commit, else of the repository.
  std::string url;
  std::vector<FileOutcome> files;
  int64_t sent_bytes = 0;  // Of large files, as compressed, and with any repeats.
  int64_t kept_bytes = 0;  // Of large files, that had arrived before.
  int64_t retries = 0;
};

// Makes one commit, or none if the repository already holds the files. Whatever ends it early, calling it
// again goes on from where it was.
UploadResult upload(const HubSettings& settings, const UploadOptions& options, const Observer& observer);

}  // namespace zrun::hub
