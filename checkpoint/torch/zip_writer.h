#pragma once

#include "checkpoint/torch/zip_format.h"
#include "core/file_system.h"

namespace zrun {

// Streams entries into an empty file, without compression and on 64-byte boundaries, as torch.save does.
// Every entry has zip64 fields, so small files take the same path as those above 4 GiB.
class ZipWriter {
 public:
  explicit ZipWriter(File& file) : file_(file) {}

  // Ends the previous entry and starts a new one.
  void begin(std::string name);
  void append(std::span<const std::byte> bytes);
  void finish();

 private:
  void end_entry();

  File& file_;
  std::optional<ZipEntry> entry_;
  int64_t size_ = 0;
  int64_t entries_ = 0;
  std::string directory_;
};

}  // namespace zrun
