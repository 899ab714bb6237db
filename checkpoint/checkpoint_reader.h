#pragma once

#include <map>
#include <span>

#include "checkpoint/manifest.h"
#include "core/tensor.h"

namespace zrun {

// Reads any elements of a checkpoint, whatever ranks, stage or types wrote it. Every byte that it hands out
// has been checked against the manifest.
class CheckpointReader {
 public:
  CheckpointReader(FileSystem& files, Path folder);
  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;

  const proto::Manifest& manifest() const { return manifest_; }

  // Throws unless the checkpoint holds exactly these tensors.
  void require(std::span<const TensorInfo> tensors) const;

  // MASTER gives the most precise weights that were saved.
  void read(const std::string& tensor, StateField field, int64_t first_element, std::span<float> values);

  std::string read_whole_file(std::string_view name);

 private:
  struct Located {
    const proto::FileRecord* file;
    const proto::Extent* extent;
  };

  void index_file(const proto::FileRecord& file);
  std::span<const std::byte> load(Located place);
  [[noreturn]] void reject(const Path& path, std::string_view fault) const;

  FileSystem& files_;
  Path folder_;
  proto::Manifest manifest_;
  // By tensor and field, then by first element.
  std::map<std::pair<std::string, StateField>, std::map<int64_t, Located>> parts_;
  const proto::Extent* loaded_extent_ = nullptr;
  std::vector<std::byte> loaded_bytes_;
};

}  // namespace zrun
