#include "runtime/run_setup.h"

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

WeightSource open_shared_source(const Config& config, const ModelOrigin& origin, const BaseModel& model,
                                Communicator& communicator, ProgressDisplay& display) {
  if (!config.resume_from_checkpoint && !config.reinit_weights) origin.fetch_weights(communicator, display);
  return make_on_every_rank(communicator, [&] { return open_source(config, model); });
}

// Rank 0 goes first, so that a bad row is found once rather than by each rank in turn.
Corpus load_shared_corpus(const Config& config, const BaseModel& model, Communicator& communicator,
                          ProgressDisplay& display) {
  std::optional<Corpus> loaded;
  on_first_rank(communicator, [&] { loaded = load_corpus(config, model, display); });
  return make_on_every_rank(
      communicator, [&] { return loaded ? std::move(*loaded) : load_corpus(config, model, display); });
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
  if (saved != wanted) {
    display.say(fmt::format("note: keeping the checkpoint's global batch size of {}, not {}", saved, wanted));
  }
  return saved;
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

RunSetup::RunSetup(Config run_config, Communicator& communicator, ProgressDisplay& display)
    : config(std::move(run_config)),
      origin(ModelOrigin::find(config.base_model, communicator, display)),
      model(
          make_on_every_rank(communicator, [&] { return BaseModel(origin.folder(), config.weight_type()); })),
      source(open_shared_source(config, origin, model, communicator, display)),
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
}

}  // namespace zrun
