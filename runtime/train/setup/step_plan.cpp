#include "runtime/train/setup/step_plan.h"

namespace zrun {
namespace {

Schedule make_schedule(const Config& config, int64_t total) {
  // A ratio counts if the steps beside it are 0, as in configs that spell out every default.
  const std::optional<int64_t> warmup_steps =
      config.optimizer.warmup_ratio > 0 ? std::nullopt : config.optimizer.warmup_steps;
  Schedule schedule{config.optimizer.lr_scheduler, config.optimizer.learning_rate,
                    choose_warmup_steps(warmup_steps, config.optimizer.warmup_ratio, total), total,
                    config.optimizer.deepspeed_schedule};
  schedule.shape = config.optimizer.schedule_shape;
  if (!schedule.deepspeed) return schedule;
  schedule.warmup_steps = std::max<int64_t>(schedule.warmup_steps, 2);  // As DeepSpeed's schedulers do.
  if (const int64_t end = schedule.deepspeed->total_num_steps.value_or(total); end < total) {
    throw InputError(
        "scheduler.params.total_num_steps is {}, but num_epochs {} makes {} steps; make them agree, or write "
        "\"auto\" in the ds_config.json",
        end, config.batch.num_epochs, total);
  }
  return schedule;
}

std::optional<int64_t> interval_in_steps(std::optional<double> interval, int64_t total_steps) {
  return interval ? std::optional(ceil_share(*interval, *interval < 1 ? total_steps : 1)) : std::nullopt;
}

// As in transformers, eval_strategy: steps without eval_steps follows the log.
std::optional<int64_t> choose_evaluation_interval(const Config& config, int64_t total_steps,
                                                  std::optional<int64_t> logging_interval) {
  const std::optional<EvalStrategy> strategy = config.evaluation.eval_strategy;
  if (strategy == EvalStrategy::epoch) return std::nullopt;
  if (strategy == EvalStrategy::steps && !config.logging.eval_steps) return logging_interval;
  return interval_in_steps(config.logging.eval_steps, total_steps);
}

// With save_strategy: best, only the last step's checkpoint can be planned.
std::optional<int64_t> choose_save_interval(const SavingSection& saving, int64_t total_steps) {
  if (saving.save_strategy == SaveStrategy::epoch) return std::nullopt;
  if (saving.save_strategy == SaveStrategy::best && !saving.save_steps) return total_steps;
  return interval_in_steps(saving.save_steps, total_steps);
}

}  // namespace

StepPlan::StepPlan(const Config& config, int64_t first_samples, SamplesInEpoch samples_in,
                   int64_t global_batch_size)
    : global_batch_size_(global_batch_size),
      micro_batch_size_(config.batch.micro_batch_size),
      samples_in_(std::move(samples_in)),
      epochs_{{0, first_samples, {1, 1 + ceil_div(first_samples, global_batch_size)}}},
      schedule_(make_schedule(config, config.batch.max_steps ? *config.batch.max_steps
                                                             : steps_in_epochs(config.batch.num_epochs))),
      logging_interval_(interval_in_steps(config.logging.logging_steps, total_steps())
                            .value_or(std::clamp<int64_t>(total_steps() / 200, 1, 10))),
      evaluation_interval_(choose_evaluation_interval(config, total_steps(), logging_interval_)),
      save_interval_(choose_save_interval(config.saving, total_steps())),
      saves_(config.saving.save_strategy != SaveStrategy::never) {}

const StepPlan::Epoch& StepPlan::add_epoch() const {
  const Epoch last = epochs_.back();
  const int64_t samples = samples_in_(last.index + 1);
  return epochs_.emplace_back(last.index + 1, samples,
                              Range{0, ceil_div(samples, global_batch_size_)}.shifted(last.steps.end));
}

int64_t StepPlan::steps_in_epochs(double epochs) const {
  constexpr double most_steps = 1e12;
  constexpr double most_packed_epochs = 1e5;
  const int64_t first_steps = epochs_.front().steps.size();
  if (epochs * static_cast<double>(first_steps) > most_steps) {
    throw InputError("num_epochs {} makes more than {} steps; lower it", epochs, most_steps);
  }
  if (!samples_in_) return ceil_share(epochs, first_steps);
  if (epochs > most_packed_epochs) {
    throw InputError(
        "sample_packing counts the steps of at most {} epochs; lower num_epochs, or set max_steps",
        most_packed_epochs);
  }
  while (static_cast<double>(epochs_.size()) < epochs) add_epoch();
  const Epoch& last = epochs_.back();
  // The slack keeps 0.1 of 10 steps at one, although 1.1 - 1 is a little more than 0.1.
  const double share = (epochs - static_cast<double>(last.index)) * (1 - 1e-10);
  return last.steps.begin - 1 + ceil_share(share, last.steps.size());
}

StepPlan::Epoch StepPlan::epoch_of(int64_t step) const {
  if (!samples_in_) {
    const Epoch& first = epochs_.front();
    const int64_t index = (step - 1) / first.steps.size();
    return {index, first.samples, first.steps.shifted(index * first.steps.size())};
  }
  while (epochs_.back().steps.end <= step) add_epoch();
  return *std::ranges::upper_bound(epochs_, step, {}, [](const Epoch& epoch) { return epoch.steps.end; });
}

// Epochs that have not been packed yet count like the last that has.
int64_t StepPlan::epochs_begun_at_end() const {
  const Epoch& last = epochs_.back();
  if (total_steps() < last.steps.end) return epoch_index(total_steps()) + 1;
  return last.index + 1 + ceil_div(total_steps() + 1 - last.steps.end, last.steps.size());
}

bool StepPlan::due(int64_t step, Interval interval) const {
  return step == total_steps() || (interval ? step % *interval == 0 : step + 1 == epoch_of(step).steps.end);
}

Range StepPlan::positions(int64_t step) const {
  const Epoch epoch = epoch_of(step);
  const int64_t first = (step - epoch.steps.begin) * global_batch_size_;
  return {first, std::min(first + global_batch_size_, epoch.samples)};
}

double StepPlan::epochs_done(int64_t step) const {
  if (step == 0) return 0;
  const Epoch epoch = epoch_of(step);
  return static_cast<double>(epoch.index) +
         (static_cast<double>(positions(step).end) / static_cast<double>(epoch.samples));
}

}  // namespace zrun
