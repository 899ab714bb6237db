#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "core/descriptor.h"
#include "core/file_system.h"
#include "core/text.h"
#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// Creates the folder if it is missing, accessible only to its owner.
void make_private_folder(const Path& folder);

// An append-only file of records, each of which is read whole or ignored. One process holds it at a time, and
// it is thread-safe. If the disk fails, records stay in memory, because people often upload when a disk is
// full.
class RecordLog {
 public:
  // Returns false if another process holds the file. `warn` receives disk errors.
  bool try_open(const Path& path, Notify warn);

  const Path& path() const { return path_; }

  // Visits the records that were there when it began; `visit` may append. The file's records end at the first
  // that is damaged, and the first append after opening drops what follows.
  void for_each(const std::function<void(const std::string&)>& visit);

  void append(const std::string& record);
  void clear();

 private:
  std::optional<std::string> read_record(int64_t offset, int64_t end) const;
  bool write_frame(const std::string& frame);
  void fall_back_to_memory(const std::string& cause);

  std::mutex mutex_;
  Path path_;
  Notify warn_;
  Descriptor file_;
  int64_t end_ = 0;
  bool tail_dropped_ = false;
  bool writable_ = false;
  double synced_s_ = now_s();
  std::vector<std::string> in_memory_;
};

}  // namespace zrun::hub
