#pragma once

#include "hub_upload/down/file_download.h"

// What downloading into a folder and into the cache have in common.
namespace zrun::hub {

constexpr size_t downloads_at_once = 8;

HubSettings for_reading(HubSettings settings);

// The listing, once it is certain that no entry could lead outside the folder that it is written to.
Listing list_for_download(const Repo& repo, const std::string& commit, const Stop& stop);

// The digest that names a file's content.
inline const std::string& content_id(const RemoteFile& file) {
  return file.sha256.empty() ? file.blob_id : file.sha256;
}

// The Hub hides the digests of a gated repository from those who may not read it.
bool has_digest(const RemoteFile& file);
void require_digest(const Repo& repo, const std::string& path, const RemoteFile& file);

// Checks that the disk of `folder` has room, and then calls `fetch` for several downloads at a time.
void fetch_all(ProgressBoard& board, std::span<const Download> downloads, const Path& folder,
               std::string_view way_to_more_room, const Stop& stop,
               const std::function<void(const Download&, ProgressBoard::Line&, const Stop&)>& fetch);

}  // namespace zrun::hub
