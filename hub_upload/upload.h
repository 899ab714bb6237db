#pragma once

#include <zrun/upload.h>

#include <map>
#include <set>
#include <string>

#include "hub_upload/api/names.h"
#include "hub_upload/api/patterns.h"
#include "hub_upload/api/progress_tracker.h"
#include "hub_upload/api/settings.h"
#include "hub_upload/known_digests.h"

namespace zrun::hub {

// The public options, plus those that only zrun's own publishing needs. Network options and callbacks are not
// read from here. They are passed as HubSettings and Observer, which other Hub calls use too.
struct UploadRequest : UploadOptions {
  RepoId repo() const { return {repo_name, repo_type}; }

  Path source;  // A folder or a file; empty if there are only `texts`.
  std::string repo_name;
  // Keyed by path relative to the `source` folder. Each of these files must exist, and its bytes are checked
  // as they are sent. DamagedFile ends the upload before the commit.
  std::map<std::string, KnownDigests> digests;
  // Additional files for the same commit, keyed by their full path in the repository.
  std::map<std::string, std::string> texts;
  // For messages: how the user sets `make_public`.
  std::string public_switch = "--public";
  // The caller has chosen each file. The folder's .gitignore and manifests are not read, and a file that the
  // repository's .gitignore excludes is an error. It is always one commit.
  bool needs_every_file = false;
  // Files that the same commit deletes, by their full path in the repository.
  std::set<std::string> removed;
  // The content ids of the files that some of `texts` were derived from, or empty for a missing one. If the
  // commit's parent has others, the upload fails with ExitStatus::try_again.
  std::map<std::string, std::string> expected_ids;
};

// The repository is public where it had to be private, so nothing was sent.
class NotPrivate : public SystemError {
 public:
  using SystemError::SystemError;
};

// Runs only the first phase of an upload: creates a missing repository, and checks that the token may write.
void prepare_repository(const HubSettings& settings, const UploadRequest& options, const Observer& observer);

// Makes one commit, several for a very large folder, or none if the repository already holds the files. After
// any interruption, calling it again resumes the upload.
UploadResult upload(const HubSettings& settings, const UploadRequest& options, const Observer& observer);

// The public upload(), for a caller that wants each message with its level.
UploadResult upload(const Path& source, const std::string& repo, const UploadOptions& options,
                    const Notify& notify);

}  // namespace zrun::hub
