#pragma once

#include "hub_upload/up/preupload.h"

namespace zrun::hub {

// The changes that a commit must make to one state of the repository.
struct Changes {
  std::vector<const Item*> writes;
  std::vector<std::string> deletions;

  bool empty() const { return writes.empty() && deletions.empty(); }
  int64_t size() const { return std::ssize(writes) + std::ssize(deletions); }
  std::vector<std::string> paths() const;
};

// The first line of a commit message, which is also the title of a pull request.
std::string summary_of(std::string_view message);

// The NDJSON body of a commit request. Small files are read one at a time as they are sent. If one has
// changed, FileChanged ends the request before the body is complete.
HttpBody commit_body(const Changes& changes, const std::string& message, const std::string& parent,
                     const Stop& stop);

}  // namespace zrun::hub
