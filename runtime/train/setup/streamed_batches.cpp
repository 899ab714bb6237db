#include "runtime/train/setup/streamed_batches.h"

namespace zrun {
namespace {

StepPlan plan_as_one_epoch(const Config& config, int64_t global_batch_size) {
  const int64_t most_steps = std::numeric_limits<int64_t>::max() / 2 / global_batch_size;
  return {config, std::min(config.batch.max_steps.value_or(1), most_steps) * global_batch_size,
          global_batch_size};
}

}  // namespace

StreamedBatches::StreamedBatches(const Config& config, int ranks, ShardCache shards, const Corpus& first,
                                 LoadCorpus load, Notify notify)
    : config_(config),
      shards_(std::move(shards)),
      first_(first),
      load_(std::move(load)),
      notify_(std::move(notify)),
      plan_(plan_as_one_epoch(config, config.samples_in_step(ranks))),
      corpus_(first),
      order_(first.size(), 0, config.seed, config.data.shuffle_merged_datasets),
      of_batch_(first) {
  enter(0);
}

void StreamedBatches::enter(int64_t visit) {
  const DataSection& data = config_.data;
  const int64_t shard = shards_.shard_at(visit);
  corpus_ = shard == shards_.shard_at(0) ? first_ : load_(shards_.fetch(shard));
  if (!corpus_.missing_stop_token().empty()) throw InputError("{}", corpus_.missing_stop_token());
  if (visit < shards_.size() && visit > 0) {
    notify_(
        fmt::format("data     shard {} of {}, {}", visit + 1, shards_.size(), corpus_.summaries().front()));
  }
  visit_ = visit;
  offset_ = 0;
  order_ = SampleOrder(corpus_.size(), 0, config_.seed, data.shuffle_merged_datasets);
  if (!data.sample_packing) return;
  const auto length_at = [this](int64_t position) {
    return corpus_.counts(order_.training_sample(visit_, position)).total;
  };
  packs_ = std::make_unique<EpochPacks>(corpus_.size(), length_at,
                                        config_.batch.micro_batch_size * data.sequence_len, data.packing);
}

Batch StreamedBatches::next() {
  const int64_t micro_batch_size = config_.batch.micro_batch_size;
  // The first shard stays, because every resume reads it to identify the data.
  std::set<int64_t> used{shards_.shard_at(0), shards_.shard_at(visit_)};
  of_batch_ = corpus_;
  Batch batch{of_batch_};
  for (int64_t slot = 0; slot < plan_.global_batch_size(); slot += packs_ ? micro_batch_size : 1) {
    if (offset_ == units()) {
      if (visit_ + 1 == shards_.size()) notify_(note("the streamed data has ended, and starts again"));
      enter(visit_ + 1);
      of_batch_.append(corpus_);
      used.insert(shards_.shard_at(visit_));
    }
    if (slot % micro_batch_size == 0) batch.samples.emplace_back();
    for (const int64_t position : packs_ ? packs_->at(offset_) : Pack{offset_}) {
      batch.samples.back().push_back(of_batch_.size() - corpus_.size() +
                                     order_.training_sample(visit_, position));
    }
    ++offset_;
  }
  // A slower rank may still be opening any shard of this step, so all of them stay until the next.
  if (std::exchange(kept_shards_, used) != used) shards_.keep_only(used);
  return batch;
}

// An offset means the same only with the same samples and the same packs.
std::string StreamedBatches::shard_sha256() const {
  const DataSection& data = config_.data;
  if (!data.sample_packing) return corpus_.sha256();
  return sha256(corpus_.sha256() + fmt::format("{} {} {}", config_.batch.micro_batch_size * data.sequence_len,
                                               data.packing.most_samples, data.packing.group_samples));
}

proto::StreamPosition StreamedBatches::position() const {
  proto::StreamPosition position;
  position.set_files_sha256(shards_.sha256());
  position.set_shards_done(visit_);
  position.set_shard_sha256(shard_sha256());
  position.set_offset(offset_);
  return position;
}

void StreamedBatches::resume(const proto::Progress& saved, bool must_match) {
  const proto::StreamPosition& position = saved.stream();
  if (position.files_sha256() != shards_.sha256() || position.shards_done() < 0) {
    if (saved.step() == 0) return;
    return notify_(
        warning("the checkpoint did not stream these files in this order, so they are read from the start"));
  }
  enter(position.shards_done());
  if (position.shard_sha256() == shard_sha256() && position.offset() >= 0 && position.offset() <= units()) {
    offset_ = position.offset();
    return;
  }
  if (must_match) {
    throw InputError(
        "the shard that the checkpoint was reading now gives other samples; restore its files, or name the "
        "checkpoint in resume_from_checkpoint to read that shard from its start");
  }
  notify_(warning("the checkpoint's shard now gives other samples or packs, so it is read from its start"));
}

}  // namespace zrun
