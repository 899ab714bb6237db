#pragma once

#include "hub_upload/api/repo.h"

namespace zrun::hub {

struct Download {
  std::string commit;
  std::string path_in_repo;
  RemoteFile remote;
  // Where the unfinished file lies, on the same file system as `target`. Two files start with this name.
  Path partial_stem;
  Path target;
};

// Fetches the missing parts side by side, checks the digest, and only then gives the file its name. The
// caller must keep other processes away from the partial files.
void download_file(const Repo& repo, const Download& download, ProgressBoard::Line& line, const Stop& stop);

// The disk space that the download still needs.
int64_t missing_bytes(const Download& download);

}  // namespace zrun::hub
