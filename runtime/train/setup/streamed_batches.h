#pragma once

#include "proto/checkpoint.pb.h"
#include "runtime/train/setup/batch.h"
#include "runtime/train/setup/shard_cache.h"

namespace zrun {

// The batches of a run that reads its data a shard at a time. Each step takes the next samples or packs,
// across shards and epochs. Every rank reads every shard, so nothing depends on the number of ranks.
class StreamedBatches {
 public:
  using LoadCorpus = std::function<Corpus(const DataSection&)>;

  // `first` holds the samples of the first shard. It and `config` must outlive this.
  StreamedBatches(const Config& config, int ranks, ShardCache shards, const Corpus& first, LoadCorpus load,
                  Notify notify);
  StreamedBatches(const StreamedBatches&) = delete;
  StreamedBatches& operator=(const StreamedBatches&) = delete;

  // The stream's length is unknown, so the run counts as one epoch, as in transformers.
  const StepPlan& plan() const { return plan_; }
  const ShardCache& shards() const { return shards_; }

  // The result is valid until the next call. No rank may call this before all have finished the last batch,
  // because it deletes the shards that are behind.
  Batch next();

  proto::StreamPosition position() const;
  // Moves to where a checkpoint was saved, without reading the shards before. If that shard's samples have
  // changed, it throws an InputError if `must_match`, and otherwise starts the shard again.
  void resume(const proto::Progress& saved, bool must_match);

 private:
  void enter(int64_t visit);
  int64_t units() const { return packs_ ? packs_->size() : corpus_.size(); }
  std::string shard_sha256() const;

  const Config& config_;
  ShardCache shards_;
  const Corpus& first_;
  LoadCorpus load_;
  Notify notify_;
  StepPlan plan_;

  int64_t visit_ = 0;
  int64_t offset_ = 0;  // The samples or packs of this visit that have been taken.
  Corpus corpus_;
  SampleOrder order_;
  std::unique_ptr<EpochPacks> packs_;

  Corpus of_batch_;  // The shards that the last batch came from, one after the other.
  std::set<int64_t> kept_shards_;
};

}  // namespace zrun
