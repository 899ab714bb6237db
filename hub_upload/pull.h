#pragma once

#include "hub_upload/api/names.h"
#include "hub_upload/api/patterns.h"
#include "hub_upload/api/progress_board.h"
#include "hub_upload/api/settings.h"

namespace zrun::hub {

struct PullOptions {
  RepoId repo;
  std::string revision = "main";
  Path folder;
  PathFilter filter;
  bool overwrite = false;  // Also replace files that no pull has written.
  // For a folder of the caller's alone, inside one that it has claimed.
  bool is_into_own_folder = false;
  // For the message about a disk that is too small.
  std::string way_to_more_room = "use --include";
};

struct PullResult {
  std::string commit;
  int64_t fetched_files = 0;
  int64_t unchanged_files = 0;
  int64_t received_bytes = 0;
};

// Makes the folder hold the files of one commit, each checked against its digest. Other files there stay.
// It refuses a folder that a job is writing to. Whatever ends it early, calling it again goes on from where
// it was.
PullResult pull(const HubSettings& settings, const PullOptions& options, const Observer& observer);

}  // namespace zrun::hub
