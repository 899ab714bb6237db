#pragma once

#include "core/file_system.h"
#include "core/json.h"
#include "core/text.h"

namespace zrun {

// An event file in a new folder under output_dir/runs, with the tags that transformers uses. If it cannot be
// written, the run warns once and continues.
class TensorBoardLog {
 public:
  TensorBoardLog(FileSystem& files, const Path& output_dir, Notify notify);

  // An entry of trainer_state.json's log_history.
  void add(const Json& entry);

 private:
  void append(const std::string& event);

  FileSystem& files_;
  Path path_;
  Notify notify_;
  std::unique_ptr<File> file_;
  int64_t size_ = 0;
  bool has_warned_ = false;
};

}  // namespace zrun
