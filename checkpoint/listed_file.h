#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace zrun {

// Checks one file of a checkpoint against its record in the manifest. A Problem is a phrase that follows the
// file's name in a message, such as "is missing".
class ListedFile {
 public:
  using Problem = std::optional<std::string>;

  ListedFile(FileSystem& files, const Path& folder, const proto::FileRecord& record);

  // Set if the file is missing or has the wrong size.
  const Problem& problem() const { return problem_; }

  // Reads and verifies an extent. `bytes` is valid only if no problem is returned.
  Problem read(const proto::Extent& extent, std::vector<std::byte>& bytes) const;

  // Reads only the extent's first and last bytes, and compares them with Extent::edges.
  Problem check_edges(const proto::Extent& extent) const;

 private:
  std::unique_ptr<File> file_;
  Problem problem_;
};

// Returns the first and last bytes of an extent, for Extent::edges.
std::string edges_of(std::span<const std::byte> extent);

}  // namespace zrun
