#pragma once

#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hub_upload/xet/hashes.h"

namespace zrun::xet {

// Builds the shards that register one file, which consists of whole xorbs in order.
class ShardBuilder {
 public:
  // Appends a xorb to the file. One that occurs again is a new term, but is listed once.
  void add_xorb(std::span<const Chunk> chunks);

  // The size of the xorb listings that no shard has taken yet.
  int64_t listed_bytes() const;

  // A shard with those listings and no file, to be sent ahead when one shard would be too large.
  std::string take_xorb_shard();

  struct FileShard {
    Hash file_hash;
    std::string body;
  };
  // The last shard: the file's record and the remaining listings. `sha256` is the 32 raw bytes.
  FileShard finish(std::string_view sha256);

 private:
  FileHasher file_hasher_;
  std::set<Hash> listed_;
  std::string terms_;
  std::string verifications_;
  std::string listings_;
};

}  // namespace zrun::xet
