#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace zrun {

// A file of a checkpoint, held against the manifest's record of it. A fault is worded to follow its name.
class ListedFile {
 public:
  using Fault = std::optional<std::string>;

  ListedFile(FileSystem& files, const Path& folder, const proto::FileRecord& record);

  // Whether it is missing or of another size.
  const Fault& fault() const { return fault_; }

  // `bytes` are the extent's only if there is no fault.
  Fault read(const proto::Extent& extent, std::vector<std::byte>& bytes) const;

  // Reads only the extent's first and last bytes, and compares them with Extent::edges.
  Fault check_edges(const proto::Extent& extent) const;

 private:
  std::unique_ptr<File> file_;
  Fault fault_;
};

// For Extent::edges.
std::string edges_of(std::span<const std::byte> extent);

}  // namespace zrun
