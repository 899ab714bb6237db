#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/file_system.h"
#include "hub_upload/api/repo.h"

namespace zrun::hub {

// A SHA-256 whose state can be saved and restored, so that a resumed upload need not read the file again.
class ResumableSha256 {
 public:
  ResumableSha256();
  // Restores the state() of a hash that had consumed `hashed_bytes`.
  ResumableSha256(std::string_view state, int64_t hashed_bytes);

  ~ResumableSha256();

  void update(std::span<const std::byte> bytes);
  // The eight chaining words, little-endian, and then the bytes that do not fill a block yet.
  std::string state() const;
  // Returns the digest as 32 raw bytes.
  std::string finish();

 private:
  struct Context;
  std::unique_ptr<Context> context_;
};

// Calls `visit` on consecutive blocks of `range`, and advances `progress` by their sizes.
void read_in_blocks(const File& file, Range range, ProgressTracker::Entry& progress, const Stop& stop,
                    const std::function<void(std::span<const std::byte>)>& visit);

// Returns the id in hex. The Hub identifies a small file by this, and a large one by its SHA-256. `other_id`
// is any commit or blob id of the repository, and shows whether it uses SHA-1 or SHA-256.
std::string git_blob_id(const File& file, std::string_view other_id, ProgressTracker::Entry& progress,
                        const Stop& stop);

bool has_content(const File& file, const RemoteFile& remote, ProgressTracker::Entry& progress,
                 const Stop& stop);

std::string to_base64(std::string_view bytes);
// Decodes unpadded base64url. Returns an empty string if the text is invalid.
std::string from_base64_url(std::string text);

}  // namespace zrun::hub
