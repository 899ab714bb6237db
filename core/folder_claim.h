#pragma once

#include <chrono>
#include <memory>

#include "core/descriptor.h"
#include "core/file_system.h"
#include "core/text.h"

namespace zrun {

struct ClaimOptions {
  std::string stem = ".zrun";  // Names the files STEM-lock and STEM-claim.
  Notify notify;               // Optional. Receives a message if claiming has to wait.
  std::chrono::milliseconds heartbeat = std::chrono::seconds(2);
  std::chrono::milliseconds lease = std::chrono::seconds(20);
};

// Exclusive write access to a folder, held until this object is destroyed or its process exits. Some shared
// file systems lack flock or enforce it on one host only, so the holder also writes a heartbeat file. Another
// process takes over once the heartbeat has stopped for `lease`. A holder that was suspended for that long
// has lost its claim, which is_held() reports.
class FolderClaim {
 public:
  // Returns null if another process has claimed the folder. The folder must exist.
  static std::unique_ptr<FolderClaim> try_for(const Path& folder, const ClaimOptions& options = {});
  // Whether another process has claimed the folder. Writes nothing unless a claim file is there.
  static bool is_taken(const Path& folder, const ClaimOptions& options = {});
  static bool is_own_file(std::string_view name, std::string_view stem);

  ~FolderClaim();

  // False once the folder has been moved, deleted or taken over. Any thread may ask.
  bool is_held() const;
  // Claims whichever folder is at the path now. Returns false if another process has claimed it.
  bool renew();

 private:
  class Lease;

  FolderClaim(Path folder, ClaimOptions options);
  bool reserve_name();

  Path folder_;
  ClaimOptions options_;
  Descriptor parent_;
  std::unique_ptr<Lease> lease_;
};

}  // namespace zrun
