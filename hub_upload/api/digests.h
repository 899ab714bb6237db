#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/file_system.h"
#include "hub_upload/api/repo.h"

namespace zrun::hub {

// A SHA-256 that can be put down and taken up by another process, so that a restart need not read again.
class ResumableSha256 {
 public:
  ResumableSha256();
  // From the state() of a hash that had taken `hashed_bytes`.
  ResumableSha256(std::string_view state, int64_t hashed_bytes);

  ~ResumableSha256();

  void update(std::span<const std::byte> bytes);
  // The eight chaining words, little-endian, and then the bytes that do not fill a block yet.
  std::string state() const;
  // 32 raw bytes.
  std::string finish();

 private:
  struct Context;
  std::unique_ptr<Context> context_;
};

// Calls `visit` on consecutive blocks of `range`, and advances `line` by them.
void read_in_blocks(const File& file, Range range, ProgressBoard::Line& line, const Stop& stop,
                    const std::function<void(std::span<const std::byte>)>& visit);

// In hex. The Hub names a small file by this, and a large one by its SHA-256. `other_id` is any commit or
// blob id of the repository, and shows which hash that uses.
std::string git_blob_id(const File& file, std::string_view other_id, ProgressBoard::Line& line,
                        const Stop& stop);

bool has_content(const File& file, const RemoteFile& remote, ProgressBoard::Line& line, const Stop& stop);

std::string to_base64(std::string_view bytes);
// Of the alphabet for URLs, without padding. Empty if the text is not that.
std::string from_base64_url(std::string text);

}  // namespace zrun::hub
