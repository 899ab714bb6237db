#pragma once

#include <set>

#include "runtime/config/config.h"
#include "runtime/train/setup/dataset_origin.h"

namespace zrun {

// The shards of streamed datasets: their files, their order, and a folder for each that is in use. A shard is
// one file, or several small files of one dataset.
class ShardCache {
 public:
  // Lists the files, and fetches no data. `feedback` must outlive the cache.
  ShardCache(const Config& config, DatasetCommits& commits, Feedback& feedback);

  int64_t size() const { return std::ssize(shards_); }
  int64_t bytes() const { return bytes_; }
  // A digest of the files' names and sizes, and of the order in which they are read.
  const std::string& sha256() const { return sha256_; }

  // The shard that is read after `visit` others. Each epoch visits every shard once.
  int64_t shard_at(int64_t visit) const;

  // Downloads the shard if necessary. The result makes load_corpus read this shard alone, and keep its tokens
  // in the shard's folder.
  DataSection fetch(int64_t shard) const;

  // Deletes the folders of all other shards, including those that an earlier run left.
  void keep_only(const std::set<int64_t>& shards) const;

 private:
  struct Shard {
    size_t dataset;
    Range files;
  };

  std::string folder_name(int64_t shard) const;

  DataSection data_;
  uint64_t seed_;
  Path folder_;
  std::vector<DatasetFiles> files_;  // For each dataset.
  std::vector<Shard> shards_;
  int64_t bytes_ = 0;
  std::string sha256_;
};

}  // namespace zrun
