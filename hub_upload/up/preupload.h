#pragma once

#include <span>

#include "hub_upload/up/file_job.h"
#include "hub_upload/upload.h"

namespace zrun::hub {

// A local file, and what is known of it so far.
struct Item {
  enum class Kind {
    small,    // Its content is sent inside the commit request.
    large,    // It is stored beforehand, and the commit names it.
    ignored,  // The repository's .gitignore excludes it.
  };

  SourceFile source;
  Kind kind = Kind::small;
  // Both ids are in hex: git's blob id for a small file, and the SHA-256 for a large one. The local id is
  // empty until the file is ready to be committed.
  std::string remote_id;
  std::string id;

  bool matches(const RemoteFile& remote) const {
    return id == (kind == Kind::large ? remote.sha256 : remote.blob_id);
  }
};

// Asks the Hub for the kind and the remote id of each of `pending`, and whether it will accept a README.md
// among them. The rules of a .gitignore or .gitattributes in `all` apply.
void classify(const Destination& destination, std::span<const Item> all, std::span<Item* const> pending,
              const Stop& stop);

// Creates the repository and the branch if they are missing, and checks that the token may write, so that
// access errors come before hours of uploading. Returns the revision that the upload starts from. A dry run
// creates nothing, and returns nothing if the repository does not exist.
std::optional<Revision> open_for_writing(const Destination& destination, const UploadRequest& options,
                                         int64_t total_bytes, const Stop& stop);

// False if a repository of that name exists.
bool create_repo(const Repo& repo, bool is_public, const Stop& stop);

}  // namespace zrun::hub
