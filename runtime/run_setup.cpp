#include "runtime/run_setup.h"

#include "core/hash.h"
#include "core/text.h"
#include "runtime/job.h"

namespace zrun {
namespace {

WeightSource open_source(const Config& config, const BaseModel& model) {
  WeightSource source;
  if (config.resume_from_checkpoint) {
    source.checkpoint = std::make_unique<CheckpointReader>(local_files(), *config.resume_from_checkpoint);
    source.checkpoint->require(model.parameters.layout.tensors());
  } else if (!config.reinit_weights) {
    source.model = model.open_weights();
  }
  return source;
}

// Rank 0 goes first, so that a bad row is found once rather than by each rank in turn.
Corpus load_shared_corpus(const Config& config, const BaseModel& model, Communicator& communicator,
                          ProgressDisplay& display) {
  on_first_rank(communicator, [&] { load_corpus(config, model, display); });
  Corpus corpus = make_on_every_rank(communicator, [&] { return load_corpus(config, model, display); });
  const std::vector<std::string> digests = communicator.exchange(corpus.sha256());
  if (const auto odd = std::ranges::adjacent_find(digests, std::not_equal_to{}); odd != digests.end()) {
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("rank {} reads other data than rank 0; give every host the same files",
                                  odd - digests.begin() + 1));
  }
  return corpus;
}

int64_t choose_global_batch_size(const Config& config, const WeightSource& source, int ranks,
                                 ProgressDisplay& display) {
  const int64_t derived = config.micro_batch_size * config.gradient_accumulation_steps.value_or(1) * ranks;
  const int64_t wanted = config.global_batch_size.value_or(derived);
  if (!source.checkpoint) {
    if (config.gradient_accumulation_steps && wanted != derived) {
      display.say("note: gradient_accumulation_steps has no effect beside global_batch_size");
    }
    return wanted;
  }
  const int64_t saved = source.checkpoint->manifest().run().global_batch_size();
  if (saved <= 0) throw InputError("the checkpoint's manifest has no global batch size; resume from another");
  if (saved != wanted)
    display.say(fmt::format("note: keeping the checkpoint's global batch size of {}, not {}", saved, wanted));
  return saved;
}

void compare_with_checkpoint(const RunSetup& setup, const proto::Manifest& saved, ProgressDisplay& display) {
  if (saved.progress().step() < 0 || saved.progress().step() > setup.plan.total_steps()) {
    throw InputError(
        "the checkpoint is at step {}, but this run ends at step {}; raise max_steps or num_epochs",
        saved.progress().step(), setup.plan.total_steps());
  }
  const proto::RunFacts now = setup.facts(1);
  const auto compare = [&](std::string_view what, bool same) {
    if (!same)
      display.say(fmt::format(
          "warning: {} changed since the checkpoint, so this run will differ from an uninterrupted one",
          what));
  };
  compare("the data or its order", now.data_sha256() == saved.run().data_sha256());
  compare("seed", now.seed() == saved.run().seed());
  compare("micro_batch_size", now.micro_batch_size() == saved.run().micro_batch_size());
}

}  // namespace

Corpus load_corpus(const Config& config, const BaseModel& model, ProgressDisplay& display) {
  const CorpusOptions options{
      .sources = config.datasets,
      .limits = {model.spec.vocabulary, config.sequence_len, config.excess_length_strategy},
      .model_folder = model.folder,
      .cache_folder = config.dataset_prepared_path};
  Corpus corpus(options, [&](double fraction) {
    display.show({"reading data", fraction, {fmt::format("{:.0f}%", 100 * fraction)}});
  });
  display.clear();
  return corpus;
}

RunSetup::RunSetup(const Config& run_config, Communicator& communicator, ProgressDisplay& display)
    : config(run_config),
      model(make_on_every_rank(communicator,
                               [&] { return BaseModel(config.base_model, config.weight_type()); })),
      source(make_on_every_rank(communicator, [&] { return open_source(config, model); })),
      corpus(load_shared_corpus(config, model, communicator, display)),
      order(make_on_every_rank(communicator,
                               [&] {
                                 return SampleOrder(corpus.size(), config.val_set_size, config.seed,
                                                    config.shuffle_merged_datasets);
                               })),
      plan(make_on_every_rank(communicator, [&] {
        return StepPlan(config, order.training_rows(),
                        choose_global_batch_size(config, source, communicator.ranks(), display));
      })) {
  config.adamw.seed = config.seed;
  if (!source.checkpoint) return;
  on_every_rank(communicator,
                [&] { compare_with_checkpoint(*this, source.checkpoint->manifest(), display); });
}

proto::RunFacts RunSetup::facts(int ranks) const {
  proto::RunFacts facts;
  facts.set_global_batch_size(plan.global_batch_size());
  facts.set_micro_batch_size(config.micro_batch_size);
  facts.set_seed(config.seed);
  facts.set_data_sha256(sha256(fmt::format("{} {} {}", to_hex(corpus.sha256()), order.validation_rows(),
                                           config.shuffle_merged_datasets)));
  facts.set_ranks(ranks);
  facts.set_zero_stage(config.zero_stage);
  facts.set_zrun_version(ZRUN_VERSION);
  return facts;
}

}  // namespace zrun
