#include "runtime/train/evaluation/best_model.h"

#include <cmath>

#include "comm/every_rank.h"
#include "runtime/train/publishing/hub_checkpoint.h"
#include "runtime/train/reporting/training_log.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {
namespace {

// Another run's checkpoint of the same step has another metric.
bool is_checkpoint_of(const proto::BestEvaluation& best, FileSystem& files, const Path& folder) {
  try {
    if (!files.exists(folder / manifest_name)) return false;
    const proto::Progress saved = read_manifest(files, folder).progress();
    return saved.step() == best.step() && saved.best().step() == best.step() &&
           saved.best().metric() == best.metric();
  } catch (const InputError&) {
    return false;
  }
}

std::vector<std::string> hub_addresses_of_run(const Config& config) {
  std::vector<std::string> addresses;
  if (config.resumes_from_hub()) addresses.push_back("hf://" + config.publishing.hub_model_id);
  if (const std::optional<Path>& named = config.saving.resume_from_checkpoint; named && is_on_hub(*named)) {
    addresses.push_back(named->string());
  }
  return addresses;
}

}  // namespace

proto::BestEvaluation count_evaluation(const EvaluationSection& keys, proto::BestEvaluation best,
                                       int64_t step, double loss) {
  const double metric = keys.metric_for_best_model == "eval_ppl" ? perplexity(loss) : loss;
  const auto beats = [&](double other) { return keys.greater_is_better ? metric > other : metric < other; };
  if (std::isfinite(metric) && (best.step() == 0 || beats(best.metric()))) {
    if (beats(best.unsaved_metric())) best.clear_unsaved_step();
    best.set_step(step);
    best.set_metric(metric);
    best.clear_later_evaluations();
  } else {
    best.set_later_evaluations(best.later_evaluations() + 1);
  }
  return best;
}

bool is_out_of_patience(const EvaluationSection& keys, const proto::BestEvaluation& best) {
  return keys.early_stopping_patience && best.later_evaluations() >= *keys.early_stopping_patience;
}

bool continues_comparison(const RunSetup& setup, const proto::Manifest& saved) {
  proto::Manifest now;
  *now.mutable_run() = describe_run(setup);
  const auto is_same = [&](const char* name) { return setting_of(now, name) == setting_of(saved, name); };
  return differences_from_run(setup, saved).empty() && is_same("test_datasets") &&
         is_same("metric_for_best_model") && is_same("greater_is_better");
}

std::optional<Path> find_best_checkpoint(const SavingSection& saving, const proto::BestEvaluation& best,
                                         CheckpointStore& store, JobControl& job) {
  const std::string found = text_from_first_rank(job, [&]() -> std::string {
    const Path own = store.folder().checkpoint(best.step());
    if (is_checkpoint_of(best, store.files(), own)) return own;
    const std::optional<Path>& named = saving.resume_from_checkpoint;
    if (!named || is_on_hub(*named)) return "";
    const Path beside = (*named / ".." / own.filename()).lexically_normal();
    if (is_checkpoint_of(best, store.files(), *named)) return *named;
    return is_checkpoint_of(best, store.files(), beside) ? beside.string() : "";
  });
  return found.empty() ? std::nullopt : std::optional<Path>(found);
}

void recover_best_checkpoint(const Config& config, const proto::BestEvaluation& best, CheckpointStore& store,
                             JobControl& job, Feedback& feedback) {
  if (best.step() == 0 || find_best_checkpoint(config.saving, best, store, job)) return;
  for (const std::string& address : hub_addresses_of_run(config)) {
    on_first_rank(job, [&] {
      try {
        fetch_checkpoint(address_of_step(address, best.step()), config.saving.output_dir, feedback);
      } catch (const Error& error) {
        if (error.status() != ExitStatus::bad_input) throw;
      }
    });
    if (find_best_checkpoint(config.saving, best, store, job)) return;
  }
  feedback.notify(warning(
      "the best checkpoint so far is missing; unless a later evaluation is better, the run will write "
      "no model until you restore {}",
      store.folder().checkpoint(best.step()).string()));
}

}  // namespace zrun
