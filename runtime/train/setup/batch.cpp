#include "runtime/train/setup/batch.h"

#include <ranges>

namespace zrun {

int64_t Batch::sample_count() const { return std::ranges::distance(samples | std::views::join); }

MicroBatch Batch::micro_batch(int64_t index) const {
  MicroBatch batch;
  for (const int64_t id : samples[index]) {
    const CachedSample sample = corpus.sample(id);
    batch.add_sample(sample.view().tokens, sample.view().labels);
  }
  return batch;
}

TokenCounts Batch::count_tokens() const {
  TokenCounts counts;
  for (const int64_t id : samples | std::views::join) counts += corpus.counts(id);
  return counts;
}

double Batch::flops(const DecoderParameters& model, const TokenCounts& counts) const {
  double sum = model.sample_flops(0, counts.targets).total();
  for (const int64_t id : samples | std::views::join) {
    sum += model.sample_flops(corpus.counts(id).total, 0).total();
  }
  return sum;
}

Batches::Batches(const Config& config, int ranks, const Corpus& corpus, const SampleOrder& order)
    : corpus_(corpus),
      order_(order),
      micro_batch_size_(config.batch.micro_batch_size),
      sequence_len_(config.data.sequence_len),
      packing_(config.data.sample_packing ? std::optional(config.data.packing) : std::nullopt),
      plan_(packing_
                ? StepPlan(
                      config, [this](int64_t epoch) { return packs_of(epoch).size() * micro_batch_size_; },
                      config.samples_in_step(ranks))
                : StepPlan(config, order.training_samples(), config.samples_in_step(ranks))),
      groups_by_length_(config.data.group_by_length) {}

// transformers groups by one rank's share of a step. The whole step does not depend on the number of ranks.
LengthGroups& Batches::groups_of(int64_t epoch) const {
  if (grouped_epoch_ == epoch) return *groups_;
  const auto length_at = [this, epoch](int64_t position) {
    return corpus_.counts(order_.training_sample(epoch, position)).total;
  };
  groups_ = std::make_unique<LengthGroups>(order_.training_samples(), length_at, plan_.global_batch_size());
  grouped_epoch_ = epoch;
  return *groups_;
}

EpochPacks& Batches::packs_of(int64_t epoch) const {
  if (packed_epoch_ == epoch) return *packs_;
  const auto length_at = [this, epoch](int64_t position) {
    return std::min(corpus_.counts(order_.training_sample(epoch, position)).total, sequence_len_);
  };
  packs_ =
      std::make_unique<EpochPacks>(order_.training_samples(), length_at, micro_batch_size_ * sequence_len_,
                                   packing_.value_or(PackingOptions{}));
  packed_epoch_ = epoch;
  return *packs_;
}

Batch unpacked_batch(const Corpus& corpus, int64_t micro_batch_size, Range positions,
                     const std::function<int64_t(int64_t)>& sample_at) {
  Batch batch{corpus};
  for_each_chunk(positions, micro_batch_size, [&](Range own) {
    std::vector<int64_t>& samples = batch.samples.emplace_back();
    for (int64_t position = own.begin; position < own.end; ++position) samples.push_back(sample_at(position));
  });
  return batch;
}

Batch Batches::for_step(int64_t step) const {
  const int64_t epoch = plan_.epoch_index(step);
  const Range positions = plan_.positions(step);
  const auto sample_at = [&](int64_t position) {
    return order_.training_sample(epoch, groups_by_length_ ? groups_of(epoch).at(position) : position);
  };
  if (!packing_) return unpacked_batch(corpus_, micro_batch_size_, positions, sample_at);
  Batch batch{corpus_};
  for (int64_t pack = positions.begin / micro_batch_size_; pack < positions.end / micro_batch_size_; ++pack) {
    std::ranges::transform(packs_of(epoch).at(pack), std::back_inserter(batch.samples.emplace_back()),
                           sample_at);
  }
  return batch;
}

}  // namespace zrun
