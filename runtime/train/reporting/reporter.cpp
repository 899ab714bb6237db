#include "runtime/train/reporting/reporter.h"

#include <fmt/ranges.h>

#include <cmath>

#include "core/text.h"

namespace zrun {
namespace {

std::string format_rate(double tokens, double seconds) {
  return format_count(std::llround(tokens / seconds)) + " tokens/s";
}

// As "5.5412 at step 1, 2.0130 at step 300". The history of a resumed run comes from a file, so it may be
// odd.
std::string describe_trend(const Json& history, const char* key) {
  std::vector<std::string> points;
  for (const Json& entry : history) {
    if (!entry.contains(key) || !entry[key].is_number() || !entry.contains("step")) continue;
    if (points.size() == 2) points.pop_back();
    points.push_back(fmt::format("{:.4f} at step {}", entry[key].get<double>(), entry["step"].dump()));
  }
  return fmt::to_string(fmt::join(points, ", "));
}

// A slice in unfrozen_parameters leaves some rows of a trained tensor frozen.
int64_t count_unfrozen(const ModelLayout& layout) {
  int64_t count = layout.parameter_count();
  for (const Parameter& parameter : layout.parameters()) {
    for (const Range frozen : parameter.traits.frozen_elements) count -= frozen.size();
  }
  return count;
}

std::string describe_state(const Sharding& sharding) {
  if (sharding.options.state_type == DType::bf16) return "bf16, rounded stochastically";
  if (sharding.options.state_type == DType::int8) return "int8 in blocks of 256, rounded stochastically";
  return sharding.has_master() ? "fp32, with master weights" : "fp32";
}

}  // namespace

void Reporter::describe_run(const Device& device, const Sharding& sharding, const MemoryPlan& memory) const {
  const Config& config = setup_.config;
  const TunedModel& model = setup_.model;
  const StepPlan& plan = setup_.plan();
  const std::unique_ptr<SavedState>& resumed = setup_.source.checkpoint;
  const std::string origin =
      resumed ? "resumed from " + resumed->folder().string()
              : std::string(config.model.reinit_weights ? "from scratch" : "with its weights");
  print("model    {}, {}: {} in {}", config.model.base_model.string(), origin,
        format_count(model.parameters.model_parameter_count(), "parameter"),
        model.describe_storage(config.model.weight_type()));
  if (!model.spec.unfrozen.empty()) {
    print("unfrozen {} in {}", format_count(count_unfrozen(*sharding.layout), "parameter"),
          format_count(std::ssize(sharding.layout->parameters()), "tensor"));
  }
  if (const std::optional<LoraSpec>& lora = model.spec.lora) {
    print("adapter  LoRA of rank {} on {}: {} in fp32{}", lora->rank,
          format_count(model.parameters.adapter_count(), "module"),
          format_count(sharding.layout->parameter_count(), "parameter"),
          setup_.source.model ? ", from lora_model_dir" : "");
  }
  for (const std::string& summary : setup_.corpus.summaries()) feedback_.notify("data     " + summary);
  if (setup_.stream) {
    print("stream   {} of {} in all; the counts of samples are those of the first shard",
          format_count(setup_.stream->shards().size(), "shard"),
          format_bytes(setup_.stream->shards().bytes()));
  }
  if (const std::optional<Corpus>& test = setup_.test_corpus) {
    for (const std::string& summary : test->summaries()) feedback_.notify("test     " + summary);
  }
  print("steps    {}, global batch size {}; {} to train on, {} to validate on",
        format_count(plan.total_steps()), format_count(plan.positions(1).size()),
        format_count(setup_.order.training_samples(), "sample"),
        format_count(setup_.test_corpus ? setup_.test_corpus->size() : setup_.order.validation_samples()));
  if (config.data.sample_packing && !setup_.stream) {
    print("packing  {} of up to {} in the first epoch",
          format_count(plan.samples_in_first_epoch() / config.batch.micro_batch_size, "pack"),
          format_count(config.batch.micro_batch_size * config.data.sequence_len, "token"));
  }
  const int64_t offloaded = memory.total_pinned_bytes();
  print("ranks    {} on {} and {} each{}", sharding.ranks, device.description(),
        format_bytes(memory.total_bytes()),
        offloaded > 0 ? fmt::format(", with {} offloaded", format_bytes(offloaded)) : "");
  print("engine   ZeRO stage {}, {} reduction; optimizer state {}{}", config.sharding.zero_stage,
        sharding.reduces_in_order() ? "ordered" : "native", describe_state(sharding),
        sharding.rounds_gradients() ? "; bf16 gradients" : "");
  if (offloaded > 0 && setup_.device == DeviceKind::cpu) {
    feedback_.notify(note("on a CPU, offloading saves no memory"));
  }
  if (resumed && !resumed->manifest().run().deepspeed_version().empty()) {
    feedback_.notify(note(
        "DeepSpeed saves no place in the data, so training resumes at this step in zrun's own sample order"));
  }
  if (resumed && resumed->manifest().progress().step() == plan.total_steps()) {
    feedback_.notify(note("the checkpoint is of the last step, so nothing is left to train{}",
                          config.saving.auto_resume_from_checkpoints
                              ? "; to start again, set auto_resume_from_checkpoints: false"
                              : ""));
  }
  if (const Schedule& schedule = plan.schedule();
      schedule.learning_rate(schedule.total_steps) < schedule.peak_learning_rate &&
      schedule.warmup_steps >= schedule.total_steps) {
    feedback_.notify(note("the run ends during its warm-up, before it reaches learning_rate"));
  }
  if (const int64_t busy = plan.most_micro_batches(); busy < sharding.ranks) {
    feedback_.notify(
        note("a step has work for only {} of the {} ranks; raise global_batch_size or lower "
             "micro_batch_size",
             busy, sharding.ranks));
  }
}

void Reporter::step_done(const StepRecord& record, std::optional<double> logged_loss) {
  constexpr double fading = 0.95;
  recent_steps_ = (recent_steps_ * fading) + 1;
  recent_tokens_ = (recent_tokens_ * fading) + static_cast<double>(record.tokens.total);
  recent_seconds_ = (recent_seconds_ * fading) + record.seconds;
  all_tokens_ += record.tokens.total;
  all_seconds_ += record.seconds;
  if (record.skipped) {
    feedback_.notify(warning("step {} was skipped, because its loss ({}) or gradient norm ({}) is not finite",
                             record.step, record.loss, record.gradient_norm));
  }
  const int64_t total = setup_.plan().total_steps();
  const double seconds_left = static_cast<double>(total - record.step) * recent_seconds_ / recent_steps_;
  Progress progress{
      .label = fmt::format("step {:{}}/{}", record.step, std::to_string(total).size(), total),
      .fraction = static_cast<double>(record.step) / static_cast<double>(total),
      .details = {fmt::format("loss {:.4f}", logged_loss.value_or(record.loss)),
                  format_rate(recent_tokens_, recent_seconds_), format_duration(seconds_left) + " left"}};
  const std::string figures = fmt::format("lr {:.2e}  grad_norm {:.3g}  epoch {:.2f}", record.learning_rate,
                                          record.gradient_norm, setup_.plan().epochs_done(record.step));
  // In a terminal the bar is overwritten, so each logged loss also gets a line that stays above it.
  if (feedback_.progress.columns() == 0) {
    progress.details.insert(progress.details.begin() + 1, figures);
  } else if (logged_loss) {
    print("{}  {}  {}", progress.label, progress.details.front(), figures);
  }
  feedback_.progress.show(progress, logged_loss.has_value());
}

void Reporter::run_done(const TrainingLog& log) const {
  const proto::Progress& progress = log.progress();
  feedback_.progress.clear();
  for (const auto& [key, name] : {std::pair("loss", "training"), std::pair("eval_loss", "evaluation")}) {
    const std::string trend = describe_trend(log.history(), key);
    if (!trend.empty()) print("{} loss: {}", name, trend);
  }
  if (all_tokens_ > 0) {
    print("trained on {} in {}, at {}", format_count(all_tokens_, "token"), format_duration(all_seconds_),
          format_rate(static_cast<double>(all_tokens_), all_seconds_));
  }
  if (const int64_t skipped = progress.step() - progress.updates(); skipped > 0) {
    feedback_.notify(warning("{} of {} skipped as not finite; check the weights, or lower learning_rate",
                             skipped, format_count(progress.step(), "step")));
  }
}

}  // namespace zrun
