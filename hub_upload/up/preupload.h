#pragma once

#include <span>

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// A local file, and what is known of it so far.
struct Item {
  enum class Kind {
    small,    // It travels inside the commit.
    large,    // It is stored beforehand, and the commit names it.
    ignored,  // By the repository's .gitignore.
  };

  SourceFile source;
  Kind kind = Kind::small;
  // In hex: git's blob id of a small file, the SHA-256 of a large one. The local one is empty until a commit
  // may name the file.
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

}  // namespace zrun::hub
