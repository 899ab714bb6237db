#pragma once

#include <map>
#include <optional>
#include <set>

#include "checkpoint/saved_state.h"

namespace zrun {

// Reads a checkpoint that zrun wrote. Every byte that it returns has been checked against the manifest.
class CheckpointReader final : public SavedState {
 public:
  CheckpointReader(FileSystem& files, Path folder);
  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;

  const Path& folder() const override { return folder_; }
  const proto::Manifest& manifest() const override { return manifest_; }
  void read(const std::string& tensor, StateField field, int64_t first_element,
            std::span<float> values) override;
  std::string read_whole_file(std::string_view name) override;
  std::vector<Damage> verify(const Verification& how) override;

 private:
  struct Located {
    const proto::FileRecord* file;
    const proto::Extent* extent;
  };

  void index_file(const proto::FileRecord& file);
  // Returns a description of the damage if the extent cannot be loaded.
  std::optional<std::string> try_to_load(Located place);
  std::span<const std::byte> load(Located place);
  [[noreturn]] void reject(const Path& path, std::string_view problem) const;

  FileSystem& files_;
  Path folder_;
  proto::Manifest manifest_;
  // By tensor and field, then by first element.
  std::map<std::pair<std::string, StateField>, std::map<int64_t, Located>> parts_;
  std::set<std::string> frozen_;
  const proto::Extent* loaded_extent_ = nullptr;
  std::vector<std::byte> loaded_bytes_;
};

}  // namespace zrun
