#include "runtime/train/setup/run_setup.h"

#include <charconv>
#include <set>

#include "checkpoint/adapter_files.h"
#include "checkpoint/model_files.h"
#include "comm/every_rank.h"
#include "core/json.h"
#include "runtime/session/hardware/host_cores.h"
#include "runtime/session/planning/fitting.h"

namespace zrun {
namespace {

void keep_frozen(const proto::Manifest& saved, ModelLayout& layout, Feedback& feedback) {
  std::set<std::string> names;
  for (const proto::TensorRecord& tensor : saved.tensors()) {
    if (tensor.frozen()) names.insert(tensor.name());
  }
  if (names.empty()) return;
  for (int index = 0; index < std::ssize(layout.parameters()); ++index) {
    if (names.contains(layout.parameters()[index].info.name)) layout.mask(index);
  }
  feedback.notify(note("keeping {} frozen, as in the checkpoint: {}{}",
                       format_count(std::ssize(names), "tensor"), *names.begin(),
                       names.size() > 1 ? " and others" : ""));
}

// Rank 0 goes first, so that a bad row is found once rather than by each rank in turn.
Corpus load_shared_corpus(const Config& config, const BaseModel& model, Communicator& communicator,
                          Feedback& feedback) {
  std::optional<Corpus> loaded;
  DatasetCommits commits;
  commits = Json::parse(text_from_first_rank(communicator, [&] {
    loaded = load_corpus(config, model, commits, feedback);
    if (!loaded->missing_terminator().empty()) {
      for (const std::string& summary : loaded->summaries()) feedback.notify("data     " + summary);
      throw InputError("{}", loaded->missing_terminator());
    }
    return Json(commits).dump(-1, ' ', false, Json::error_handler_t::replace);
  }));
  return make_on_every_rank(communicator, [&] {
    return loaded ? std::move(*loaded) : load_corpus(config, model, commits, feedback);
  });
}

// A CPU gives memory only to what is touched, so a plan that is too large may still do for short rows.
bool fits_with_its_rows(RunShape shape, const Capacity& capacity, Communicator& communicator,
                        Feedback& feedback) {
  const Config config = shape.config;
  const auto fits_at = [&](int64_t tokens) {
    shape.config.data.sequence_len = tokens;
    return capacity.fit(shape.footprint()) != Fit::no;
  };
  if (shape.device != DeviceKind::cpu || config.hardware.memory || config.data.sample_packing ||
      fits_at(config.data.sequence_len) || !fits_at(2)) {
    return false;
  }
  const Corpus corpus = load_shared_corpus(config, *shape.model, communicator, feedback);
  int64_t longest = 2;
  for (int64_t row = 0; row < corpus.size(); ++row) {
    longest = std::max(longest, corpus.counts(row).total);
  }
  if (largest_of_all_ranks(communicator, fits_at(longest) ? 0 : 1) > 0) return false;
  feedback.notify(note("rows of sequence_len would not fit in memory, but the longest has {}",
                       format_count(longest, "token")));
  return true;
}

std::optional<int64_t> saved_micro_batch_size(const proto::RunFacts& run, int64_t sequence_len) {
  for (const proto::Setting& setting : run.settings()) {
    if (setting.name() != "micro_batch_size") continue;
    int64_t size = 0;
    std::from_chars(setting.value().data(), setting.value().data() + setting.value().size(), size);
    if (size > 0 && size <= max_micro_batch_tokens / sequence_len) return size;
  }
  return std::nullopt;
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

}  // namespace

Corpus load_corpus(const Config& config, const BaseModel& model, DatasetCommits& commits,
                   Feedback& feedback) {
  const WithoutBinding on_all_cores;
  const CorpusOptions options{.sources = locate_datasets(config.data.datasets, commits, feedback),
                              .limits = {model.spec.vocabulary, config.data.sequence_len,
                                         config.data.excess_length_strategy.value_or(ExcessLength::drop)},
                              .model_folder = model.folder,
                              .cache_folder = config.data.dataset_prepared_path,
                              .threads = usable_cores(),
                              .end_token = config.data.end_token()};
  Corpus corpus(options, [&](double fraction) { feedback.progress.show_share("reading data", fraction); });
  feedback.progress.clear();
  return corpus;
}

// Before the weights are fetched and the data is read, so that a run which cannot fit costs no time.
Capacity RunSetup::settle_sizes(const SavedState* checkpoint, std::optional<int> gpu,
                                Communicator& communicator, Feedback& feedback) {
  Capacity measured = measure_capacity(shape(), gpu, communicator);
  const proto::RunFacts saved = checkpoint != nullptr ? checkpoint->manifest().run() : proto::RunFacts();
  if (config.batch.chooses_micro_batch_size) {
    RunShape wanted = shape();
    if (saved.global_batch_size() > 0) wanted.config.batch.global_batch_size = saved.global_batch_size();
    const std::optional<int64_t> kept = saved_micro_batch_size(saved, config.data.sequence_len);
    config.batch.micro_batch_size = kept ? *kept : choose_micro_batch_size(wanted, measured);
    feedback.notify(note("micro_batch_size is {}, {}", config.batch.micro_batch_size,
                         kept ? "as in the checkpoint" : "chosen by the plan"));
  }
  const int64_t rows = choose_global_batch_size(config, saved.global_batch_size(), ranks, feedback);
  if (rows != config.samples_in_step(ranks)) config.batch.global_batch_size = rows;
  if (fits_with_its_rows(shape(), measured, communicator, feedback)) return measured;
  on_first_rank(communicator, [&] { require_fit(shape(), measured, feedback.notify); });
  return measured;
}

RunSetup::RunSetup(Config run_config, WeightSource resumed, std::optional<int> gpu, LaunchedRank& rank)
    : config(std::move(run_config)),
      ranks(rank.job().ranks()),
      device(gpu ? DeviceKind::cuda : DeviceKind::cpu),
      origin(ModelOrigin::find(config.model.base_model, rank.job(), rank.feedback())),
      model(make_on_every_rank(
          rank.job(), [&] { return describe_tuned_model(config, origin.folder(), rank.feedback().notify); })),
      hardware(rank.start_hardware(shape().hardware_options(), gpu)),
      capacity(settle_sizes(resumed.checkpoint.get(), gpu, rank.job(), rank.feedback())),
      source(open_weight_source(config, std::move(resumed), origin, model, rank.job(), rank.feedback())),
      corpus(load_shared_corpus(config, model, rank.job(), rank.feedback())),
      order(make_on_every_rank(rank.job(),
                               [&] {
                                 return SampleOrder(corpus.size(), config.data.val_set_size, config.seed,
                                                    config.data.shuffle_merged_datasets);
                               })),
      batches(make_on_every_rank(
          rank.job(), [&] { return std::make_unique<const Batches>(config, ranks, corpus, order); })),
      plan(batches->plan()) {
  if (model.was_untied) {
    on_first_rank(rank.job(), [&] { require_fit(shape(), capacity, rank.feedback().notify); });
  }
  if (source.base) {
    model.companion_files[std::string(base_fingerprint_name)] = base_record(source.base_digest);
  }
  if (source.checkpoint) keep_frozen(source.checkpoint->manifest(), model.parameters.layout, rank.feedback());
}

}  // namespace zrun
