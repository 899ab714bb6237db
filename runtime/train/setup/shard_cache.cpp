#include "runtime/train/setup/shard_cache.h"

#include "core/hash.h"
#include "core/random.h"
#include "data/sample_order.h"

namespace zrun {
namespace {

// Runs that share dataset_prepared_path must not delete each other's shards.
Path stream_folder(const Config& config) {
  const Path output = std::filesystem::absolute(config.saving.output_dir / "").lexically_normal();
  return config.data.dataset_prepared_path / ("stream-" + to_hex(sha256(output.string())).substr(0, 16));
}

// A remainder that is too small joins the last group, so that no shard is judged by a few rows.
std::vector<Range> group_files(const std::vector<int64_t>& sizes, int64_t least_bytes) {
  std::vector<Range> groups;
  int64_t begin = 0;
  int64_t bytes = 0;
  for (int64_t file = 0; file < std::ssize(sizes); ++file) {
    bytes += sizes[file];
    if (bytes < least_bytes) continue;
    groups.push_back({std::exchange(begin, file + 1), file + 1});
    bytes = 0;
  }
  if (groups.empty()) groups.emplace_back();
  groups.back().end = std::ssize(sizes);
  return groups;
}

}  // namespace

ShardCache::ShardCache(const Config& config, DatasetCommits& commits, Feedback& feedback)
    : data_(config.data), seed_(config.seed), folder_(stream_folder(config)) {
  std::string listing = data_.shuffle_merged_datasets ? fmt::to_string(seed_) : "in order";
  for (const DatasetSource& source : data_.datasets) {
    if (source.split.is_sliced() || source.shard.count > 1) {
      throw InputError(
          "{}: streamed data cannot have a slice or 'shards', because its rows are not counted; choose files "
          "with data_files instead, or train without streaming",
          source.label());
    }
    const DatasetFiles& files = files_.emplace_back(list_dataset_files(source, commits, feedback));
    for (const Range group : group_files(files.sizes, data_.streaming_shard_size)) {
      shards_.push_back({files_.size() - 1, group});
      listing += '\n';
      for (int64_t file = group.begin; file < group.end; ++file) {
        listing += fmt::format("{}/{}/", files.paths[file].filename().string(), files.sizes[file]);
        bytes_ += files.sizes[file];
      }
    }
  }
  sha256_ = zrun::sha256(listing);
}

int64_t ShardCache::shard_at(int64_t visit) const {
  if (!data_.shuffle_merged_datasets) return visit % size();
  return permute(visit % size(), size(), random_key(seed_, RandomPurpose::shuffle, visit / size(), "stream"));
}

std::string ShardCache::folder_name(int64_t shard) const {
  return fmt::format("{}-{}", to_hex(sha256_).substr(0, 16), shard);
}

DataSection ShardCache::fetch(int64_t shard) const {
  const auto [dataset, files] = shards_.at(shard);
  DataSection data = data_;
  data.dataset_prepared_path = folder_ / folder_name(shard);
  data.datasets = {data_.datasets[dataset]};
  data.datasets.front().files = files_[dataset].fetch(files, data.dataset_prepared_path);
  return data;
}

// Several ranks may delete a folder at once, and what cannot be deleted now is tried again at the next shard.
void ShardCache::keep_only(const std::set<int64_t>& shards) const {
  std::set<std::string> kept;
  for (const int64_t shard : shards) kept.insert(folder_name(shard));
  for (const std::string& name : local_files().list(folder_)) {
    std::error_code ignored;
    if (!kept.contains(name)) std::filesystem::remove_all(folder_ / name, ignored);
  }
}

}  // namespace zrun
