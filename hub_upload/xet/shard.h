#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>

#include "hub_upload/xet/hashes.h"

namespace zrun::xet {

// Builds the shards that register files, one after the other.
class ShardBuilder {
 public:
  // Appends a xorb to the file. One that occurs again is a new term, but is listed once.
  void add_xorb(std::span<const Chunk> chunks);

  // Announces a new xorb, unless it has been, and returns its hash.
  Hash list_xorb(std::span<const Chunk> chunks);
  // Appends `chunks` to the file. They lie in `xorb` from its chunk number `first` on.
  void add_term(const Hash& xorb, int64_t first, std::span<const Chunk> chunks);
  // Returns the file's hash. The next term starts another file. `sha256` is the 32 raw bytes.
  Hash end_file(std::string_view sha256);

  // The size of the xorb listings that no shard has taken yet.
  int64_t listed_bytes() const;

  // A shard with those listings and the files that have ended. One without a file is sent ahead when a single
  // shard would be too large.
  std::string take_shard();

 private:
  FileHasher file_hasher_;
  std::set<Hash> listed_;
  std::string files_;
  std::string terms_;
  std::string verifications_;
  std::string listings_;
};

}  // namespace zrun::xet
