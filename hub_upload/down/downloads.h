#pragma once

#include "hub_upload/api/repo.h"

// The code that downloads into a folder and into the cache share.
namespace zrun::hub {

struct Download {
  std::string commit;
  std::string path_in_repo;
  RemoteFile remote;
  // The path prefix of the two files of an unfinished download, on the same file system as `target`.
  Path partial_stem;
  Path target;
};

// Fetches the missing parts in parallel, checks the digest, and only then renames the file to its target. The
// caller must keep other processes away from the partial files.
void download_file(const Repo& repo, const Download& download, ProgressTracker::Entry& progress,
                   const Stop& stop);

// The disk space that the download still needs.
int64_t missing_bytes(const Download& download);

constexpr size_t downloads_at_once = 8;

HubSettings for_reading(HubSettings settings);

// Lists the commit's files, and checks that no path could lead outside the target folder.
Listing list_for_download(const Repo& repo, const std::string& commit, const Stop& stop);

// The digest that identifies a file's content.
inline const std::string& content_id(const RemoteFile& file) {
  return file.sha256.empty() ? file.blob_id : file.sha256;
}

// The Hub hides the digests of a gated repository from those who may not read it.
bool has_digest(const RemoteFile& file);
void require_digest(const Repo& repo, const std::string& path, const RemoteFile& file);

// Checks that the disk of `folder` has room, and then calls `fetch` for several downloads at a time.
void fetch_all(ProgressTracker& tracker, std::span<const Download> downloads, const Path& folder,
               std::string_view disk_space_advice, const Stop& stop,
               const std::function<void(const Download&, ProgressTracker::Entry&, const Stop&)>& fetch);

}  // namespace zrun::hub
