#pragma once

#include <chrono>
#include <memory>

#include "core/descriptor.h"
#include "core/file_system.h"
#include "core/text.h"

namespace zrun {

struct ClaimOptions {
  std::string stem = ".zrun";  // Of the files STEM-lock and STEM-claim.
  Notify notify;               // Optional; told of a wait.
  std::chrono::milliseconds heartbeat = std::chrono::seconds(2);
  std::chrono::milliseconds lease = std::chrono::seconds(20);
};

// One process's sole right to write into a folder. It ends with this object or its process.
//
// flock is missing on some shared file systems, and reaches only one host on others. So the holder also keeps
// rewriting a file of its own, and another process takes over only once that has stood still for a lease.
// A holder that was suspended for as long has lost its claim, and learns so from is_held().
class FolderClaim {
 public:
  // Null if another process has the folder, which must exist.
  static std::unique_ptr<FolderClaim> try_for(const Path& folder, const ClaimOptions& options = {});
  // Whether another process has it. A folder that shows no sign of a claim is left untouched.
  static bool is_taken(const Path& folder, const ClaimOptions& options = {});
  static bool is_own_file(std::string_view name, std::string_view stem);

  ~FolderClaim();

  // False once the folder has been moved, deleted or taken over. Any thread may ask.
  bool is_held() const;
  // Claims the folder that has the name now. False if another process has it.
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
