#pragma once

#include <optional>

#include "hub_upload/up/record_log.h"
#include "hub_upload/xet/hashes.h"

namespace zrun::hub {

constexpr uint32_t chunk_index_format_version = 1;
constexpr std::string_view chunk_index_extension = ".chunks";

// The index is named after the content, so the digest that the Hub reports for a path finds the index of the
// version that the Hub has.
Path chunk_index_path(const Path& folder, const std::string& repo_url, const std::string& sha256_in_hex);

// Consecutive chunks of a file that are also consecutive in a xorb.
struct Term {
  xet::Hash xorb;
  int64_t first_chunk = 0;  // In the xorb.
  std::span<const xet::Chunk> chunks;
  bool is_new = false;
};

// How a range of a file is stored: as terms, of which the new ones form one new xorb.
struct Packing {
  std::vector<Term> terms;
  std::vector<xet::Chunk> new_chunks;
  xet::Hash new_xorb{};
};

// Where the Hub keeps the chunks of one version of a file.
class ChunkIndex {
 public:
  // An index only saves work, so one that is missing, damaged, locked or of a later version is skipped.
  static ChunkIndex read(const Path& path);
  static void append(RecordLog& log, const Term& term);

  // The terms point into `chunks`. If no chunk is known, the new xorb holds them all.
  Packing pack(std::span<const xet::Chunk> chunks) const;

 private:
  using Key = std::array<std::byte, 16>;
  struct Entry {
    Key key;
    uint32_t xorb;
    uint32_t chunk;
  };

  static Key key_of(const xet::Chunk& chunk);
  std::optional<Term> known_start_of(std::span<const xet::Chunk> chunks) const;

  std::vector<xet::Hash> xorbs_;  // One for each run.
  std::vector<Entry> entries_;    // In the order of the file.
  std::vector<uint32_t> by_key_;
};

}  // namespace zrun::hub
