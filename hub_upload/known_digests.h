#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/file_names.h"
#include "core/file_system.h"

namespace zrun::hub {

// The digests that were recorded when a file was written, as raw SHA-256.
struct KnownDigests {
  struct Piece {
    int64_t end = 0;
    std::string sha256;
  };

  // The pieces cover the file without gaps. Each uploaded part also reads the rest of the pieces at its two
  // ends, so a piece should be smaller than a part.
  std::vector<Piece> pieces;
  // The digest of the whole file, or empty. It saves LFS a pass over the file.
  std::string sha256;

  static KnownDigests of(std::string_view content);

  int64_t size() const { return pieces.empty() ? 0 : pieces.back().end; }
  // A hash that identifies the content.
  std::string fingerprint() const;
};

// A file does not match its digests. Retrying cannot help.
class DamagedFile : public SystemError {
 public:
  DamagedFile(const Path& path, std::string_view problem) : SystemError("{} {}", path.string(), problem) {}
};

// Returns the digests of the manifest in `checkpoint` and of each file that it lists, by file name. Throws
// DamagedFile if the manifest is missing or damaged.
std::map<std::string, KnownDigests> read_checkpoint_digests(const Path& checkpoint);

}  // namespace zrun::hub
