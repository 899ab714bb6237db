#include "runtime/train/setup/run_setup.h"

#include <set>

#include "checkpoint/model_weights.h"
#include "comm/every_rank.h"
#include "core/json.h"
#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/inputs/vocabulary.h"
#include "runtime/session/planning/fitting.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {
namespace {

void keep_frozen(const proto::Manifest& saved, ModelLayout& layout, Feedback& feedback) {
  std::set<std::string> names;
  for (const proto::TensorRecord& tensor : saved.tensors()) {
    if (tensor.frozen()) names.insert(tensor.name());
  }
  // What a config has frozen, a config can unfreeze.
  if (names.empty() || !setting_of(saved, "unfrozen_parameters").empty()) return;
  for (int index = 0; index < std::ssize(layout.parameters()); ++index) {
    if (names.contains(layout.parameters()[index].info.name)) layout.mask(index);
  }
  feedback.notify(note("keeping {} frozen, as in the checkpoint: {}{}",
                       format_count(std::ssize(names), "tensor"), *names.begin(),
                       names.size() > 1 ? " and others" : ""));
}

// Returns load(commits). Rank 0 goes first, so that all ranks use the same commit of a repository, and a bad
// row is found once rather than by each rank in turn.
template <class Load>
auto load_on_first_rank_first(JobControl& job, const Load& load) {
  DatasetCommits commits;
  std::optional<decltype(load(commits))> loaded;
  commits = Json::parse(text_from_first_rank(job, [&] {
    loaded.emplace(load(commits));
    return Json(commits).dump(-1, ' ', false, Json::error_handler_t::replace);
  }));
  return make_on_every_rank(job, [&] { return loaded ? std::move(*loaded) : load(commits); });
}

Corpus load_shared_corpus(const DataSection& data, const BaseModel& model, JobControl& job,
                          Feedback& feedback) {
  return load_on_first_rank_first(job, [&](DatasetCommits& commits) {
    Corpus corpus = load_corpus(data, model, commits, feedback);
    if (job.rank() > 0 || corpus.missing_stop_token().empty()) return corpus;
    for (const std::string& summary : corpus.summaries()) feedback.notify("data     " + summary);
    throw InputError("{}", corpus.missing_stop_token());
  });
}

void open_stream(RunSetup& setup, ShardCache shards, Feedback& feedback) {
  const auto load = [&setup, &feedback](const DataSection& shard) {
    DatasetCommits none;
    return load_corpus(shard, setup.model, none, feedback);
  };
  setup.stream = std::make_unique<StreamedBatches>(setup.config, setup.ranks, std::move(shards), setup.corpus,
                                                   load, feedback.notify);
}

// Host memory is committed only when it is touched, so a plan that is too large may still fit with short
// samples.
bool fits_with_its_samples(RunShape shape, const Capacity& capacity, JobControl& job, Feedback& feedback) {
  const Config config = shape.config;
  const auto fits_at = [&](int64_t tokens) {
    shape.config.data.sequence_len = tokens;
    return capacity.fit(shape.footprint()) != Fit::no;
  };
  if (shape.device != DeviceKind::cpu || config.hardware.memory || config.data.sample_packing ||
      config.data.streaming || fits_at(config.data.sequence_len) || !fits_at(2)) {
    return false;
  }
  const Corpus corpus = load_shared_corpus(config.data, *shape.model, job, feedback);
  int64_t longest = 2;
  for (int64_t row = 0; row < corpus.size(); ++row) {
    longest = std::max(longest, corpus.counts(row).total);
  }
  if (largest_of_all_ranks(job, fits_at(longest) ? 0 : 1) > 0) return false;
  feedback.notify(
      note("samples of sequence_len tokens would not fit in memory, but the longest sample has only {}",
           format_count(longest, "token")));
  return true;
}

std::optional<int64_t> saved_micro_batch_size(const proto::Manifest& saved, int64_t sequence_len) {
  const std::optional<int64_t> size = parse_number<int64_t>(setting_of(saved, "micro_batch_size"));
  return size > 0 && size <= max_micro_batch_tokens / sequence_len ? size : std::nullopt;
}

int64_t choose_global_batch_size(const Config& config, int64_t saved, int ranks, Feedback& feedback) {
  const int64_t derived =
      config.batch.micro_batch_size * config.batch.gradient_accumulation_steps.value_or(1) * ranks;
  const int64_t wanted = config.samples_in_step(ranks);
  if (saved <= 0) {
    if (config.batch.gradient_accumulation_steps && wanted != derived) {
      feedback.notify(note("gradient_accumulation_steps has no effect beside global_batch_size"));
    }
    return wanted;
  }
  if (saved != wanted) {
    feedback.notify(note("keeping the checkpoint's global batch size of {}, not {}", saved, wanted));
  }
  return saved;
}

// Returns the memory that a rank has, and puts the batch sizes that the run will use into `shape`.
Capacity settle_batch_sizes(RunShape& shape, const SavedState* checkpoint, std::optional<int> gpu,
                            JobControl& job, Feedback& feedback) {
  Capacity capacity = measure_capacity(shape, gpu, job);
  BatchSection& batch = shape.config.batch;
  const proto::Manifest& saved =
      checkpoint != nullptr ? checkpoint->manifest() : proto::Manifest::default_instance();
  const int64_t saved_samples = saved.run().global_batch_size();
  if (batch.chooses_micro_batch_size) {
    RunShape wanted = shape;
    if (saved_samples > 0) wanted.config.batch.global_batch_size = saved_samples;
    const std::optional<int64_t> kept = saved_micro_batch_size(saved, shape.config.data.sequence_len);
    batch.micro_batch_size = kept ? *kept : choose_micro_batch_size(wanted, capacity);
    const bool adds_tiles = !shape.config.model.tiled_mlp &&
                            (kept ? !setting_of(saved, "tiled_mlp").empty() : wanted.config.model.is_tiled());
    if (adds_tiles) shape.config.model.tiled_mlp = true;
    feedback.notify(note("micro_batch_size is {}{}, {}", batch.micro_batch_size,
                         adds_tiles ? " with tiled_mlp" : "",
                         kept ? "as in the checkpoint" : "chosen by the plan"));
  }
  const int64_t samples = choose_global_batch_size(shape.config, saved_samples, shape.ranks, feedback);
  if (samples != shape.config.samples_in_step(shape.ranks)) batch.global_batch_size = samples;
  return capacity;
}

bool has_head(const proto::Manifest& saved) {
  return std::ranges::count(saved.tensors(), head_weight, &proto::TensorRecord::name) > 0;
}

void match_model_to_checkpoint(const Config& config, const WeightSource& source, TunedModel& model,
                               JobControl& job, Feedback& feedback) {
  // The steps that follow are collective, and depend on these.
  const std::string choices = fmt::format("{} {} {} {}", config.model.reinit_weights, config.adapter.enabled,
                                          config.adapter.model_dir.has_value(), source.checkpoint != nullptr);
  if (const std::optional<int> other = first_to_differ(job, choices)) {
    throw SharedError(ExitStatus::bad_input,
                      "rank {} differs from rank 0 in reinit_weights, adapter, lora_model_dir or "
                      "the checkpoint; give every host the same config, model and data",
                      *other);
  }
  // A full fine-tune resumes with the head that it had, and may not have base_model's weights at hand.
  if (source.checkpoint && !config.adapter.enabled) {
    untie_head_if(model.spec.tied_embedding && has_head(source.checkpoint->manifest()), model, job,
                  feedback.notify);
  }
  if (!source.awaited_address.empty()) {
    if (source.checkpoint->manifest().weights_only()) throw AnotherRunOnHub(config, "save_only_model");
    const bool fits = source.checkpoint->difference_from(model.parameters.layout.tensors()).empty();
    if (largest_of_all_ranks(job, fits ? 1 : 0) == 0) throw AnotherRunOnHub(config, "its tensors");
  }
  on_every_rank(job, [&] {
    if (source.checkpoint) source.checkpoint->require(model.parameters.layout.tensors());
  });
}

}  // namespace

Corpus load_corpus(const DataSection& data, const BaseModel& model, DatasetCommits& commits,
                   Feedback& feedback) {
  const WithoutBinding on_all_cores;
  const CorpusOptions options{.sources = locate_datasets(data.datasets, commits, feedback),
                              .limits = {model.spec.vocabulary, data.sequence_len,
                                         data.excess_length_strategy.value_or(ExcessLength::drop)},
                              .model_folder = model.folder,
                              .cache_folder = data.dataset_prepared_path,
                              .threads = usable_cores(),
                              .token_changes = model.token_changes};
  Corpus corpus(options, [&](double fraction) { feedback.progress.show_share("reading data", fraction); });
  feedback.progress.clear();
  return corpus;
}

std::unique_ptr<RunSetup> prepare_run(Config config, WeightSource resumed, std::optional<int> gpu,
                                      LaunchedRank& rank) {
  JobControl& job = rank.job();
  Feedback& feedback = rank.feedback();

  if (resumed.checkpoint) config.vocabulary.resumed_rows = saved_vocabulary(resumed.checkpoint->manifest());
  ModelOrigin origin = ModelOrigin::find(config.model.base_model, job, feedback);
  TunedModel model =
      make_on_every_rank(job, [&] { return describe_tuned_model(config, origin.folder(), feedback.notify); });

  // The hardware starts first, so that NCCL has taken its memory when the capacity is measured. The fit is
  // checked before any download, so that a run which cannot fit costs no time.
  RunShape shape{&model, std::move(config), job.ranks(), gpu ? DeviceKind::cuda : DeviceKind::cpu,
                 find_hosts(job)};
  if (shape.hosts.count() > 1) {
    feedback.notify(
        fmt::format("network  {}{}", describe(shape.hosts),
                    shape.sharding().keeps_host_copy() ? "; each keeps a copy of the weights" : ""));
  }
  Hardware& hardware = rank.start_hardware(shape.hardware_options(), gpu);
  const Capacity capacity = settle_batch_sizes(shape, resumed.checkpoint.get(), gpu, job, feedback);
  const auto check_fit = [&] { on_first_rank(job, [&] { require_fit(shape, capacity, feedback.notify); }); };
  if (!fits_with_its_samples(shape, capacity, job, feedback)) check_fit();
  config = shape.config;

  match_model_to_checkpoint(config, resumed, model, job, feedback);
  WeightSource source = open_weight_source(config, std::move(resumed), origin, model, job, feedback);
  if (model.was_untied) check_fit();
  if (source.checkpoint && model.spec.unfrozen.empty()) {
    keep_frozen(source.checkpoint->manifest(), model.parameters.layout, feedback);
  }

  std::optional<ShardCache> shards;
  DataSection first_data = config.data;
  if (config.data.streaming) {
    const ShardCache& listed = shards.emplace(load_on_first_rank_first(
        job, [&](DatasetCommits& commits) { return ShardCache(config, commits, feedback); }));
    on_every_rank(job, [&] { first_data = listed.fetch(listed.shard_at(0)); });
  }
  Corpus corpus = load_shared_corpus(first_data, model, job, feedback);
  SampleOrder order = make_on_every_rank(job, [&] {
    return SampleOrder(corpus.size(), config.data.val_set_size, config.seed,
                       config.data.shuffle_merged_datasets);
  });

  auto setup = std::make_unique<RunSetup>(std::move(config), shape.ranks, shape.device, shape.hosts,
                                          std::move(origin), std::move(model), hardware, capacity,
                                          std::move(source), std::move(corpus), order);
  on_every_rank(job, [&] {
    setup->batches =
        std::make_unique<const Batches>(setup->config, setup->ranks, setup->corpus, setup->order);
    if (shards) open_stream(*setup, std::move(*shards), feedback);
  });
  if (DataSection data = setup->config.data; !data.test_datasets.empty()) {
    data.datasets = data.test_datasets;
    setup->test_corpus = load_shared_corpus(data, setup->model, job, feedback);
  }
  require_ranks_to_agree(*setup, job);
  hardware.map_shared_memory(setup->shape().footprint().arena.total_shared_bytes());
  return setup;
}

}  // namespace zrun
