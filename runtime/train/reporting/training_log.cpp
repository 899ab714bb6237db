#include "runtime/train/reporting/training_log.h"

#include <cmath>
#include <limits>

#include "checkpoint/model_files.h"

namespace zrun {
namespace {

// transformers allows additions only among the callbacks, and skips those that it does not know.
constexpr const char* tracker_id_place = "/stateful_callbacks/ZrunTrackers/attributes/run_id";

}  // namespace

std::string tracker_id_in(const Json& trainer_state) {
  const Json::json_pointer place(tracker_id_place);
  if (!trainer_state.contains(place) || !trainer_state[place].is_string()) return "";
  // The id becomes a part of folder names and queries.
  const std::string id = trainer_state[place].get<std::string>();
  return id.find_first_not_of("0123456789abcdef") == std::string::npos ? id : "";
}

double perplexity(double loss) {
  constexpr double places = 1e5;
  return std::round(std::exp(loss) * places) / places;
}

void TrainingLog::restore(SavedState& checkpoint, const Notify& notify) {
  progress_ = checkpoint.manifest().progress();
  try {
    const Json state = parse_json(checkpoint.read_whole_file(trainer_state_name), trainer_state_name);
    history_ = JsonFields(state, std::string(trainer_state_name)).array("log_history");
    tracker_id_ = tracker_id_in(state);
  } catch (const InputError&) {
    // Training needs nothing from that file, so it must not cost the checkpoint.
    notify(
        warning("the checkpoint's {} is missing or changed, so the log restarts here", trainer_state_name));
  }
}

void TrainingLog::forget_bad_steps() {
  progress_.clear_skips_in_a_row();
  progress_.clear_high_losses_in_a_row();
}

std::optional<double> TrainingLog::add_step(const StepRecord& record) {
  progress_.set_step(record.step);
  progress_.set_tokens_total(progress_.tokens_total() + record.tokens.total);
  progress_.set_tokens_trainable(progress_.tokens_trainable() + record.tokens.trainable);
  progress_.set_skips_in_a_row(record.skipped ? progress_.skips_in_a_row() + 1 : 0);
  if (!record.skipped) {
    progress_.set_high_losses_in_a_row(record.has_high_loss ? progress_.high_losses_in_a_row() + 1 : 0);
    progress_.set_updates(progress_.updates() + 1);
    progress_.set_unlogged_loss_sum(progress_.unlogged_loss_sum() + record.loss);
    progress_.set_unlogged_steps(progress_.unlogged_steps() + 1);
  }
  unlogged_trainable_tokens_ += record.tokens.trainable;
  unlogged_seconds_ += record.seconds;
  unlogged_flops_ += record.flops;
  if (!plan_.logs_after(record.step)) return std::nullopt;

  // A figure that is not finite is written as null.
  const double loss = progress_.unlogged_steps() > 0
                          ? progress_.unlogged_loss_sum() / static_cast<double>(progress_.unlogged_steps())
                          : std::numeric_limits<double>::quiet_NaN();
  const auto in_gib = [](int64_t bytes) { return std::round(100 * static_cast<double>(bytes) / gibi) / 100; };
  const double flops = unlogged_flops_ / unlogged_seconds_ / ranks_;
  history_.push_back({{"step", record.step},
                      {"epoch", plan_.epochs_done(record.step)},
                      {"loss", loss},
                      {"ppl", perplexity(loss)},
                      {"grad_norm", record.gradient_norm},
                      {"learning_rate", record.learning_rate},
                      {"skipped_steps", progress_.step() - progress_.updates()},
                      {"tokens/total", progress_.tokens_total()},
                      {"tokens/trainable", progress_.tokens_trainable()},
                      {"tokens/train_per_sec_per_gpu",
                       static_cast<double>(unlogged_trainable_tokens_) / unlogged_seconds_ / ranks_},
                      {"memory/max_active (GiB)", in_gib(device_.allocated_bytes)},
                      {"memory/max_allocated (GiB)", in_gib(device_.allocated_bytes)},
                      {"memory/device_reserved (GiB)", in_gib(device_.peak_bytes())},
                      {"utilisation/tflops_per_rank", flops / 1e12},
                      {"utilisation/share_of_matmul_rate", flops / device_.matmul_flops}});
  progress_.clear_unlogged_loss_sum();
  progress_.clear_unlogged_steps();
  unlogged_trainable_tokens_ = 0;
  unlogged_seconds_ = 0;
  unlogged_flops_ = 0;
  return loss;
}

void TrainingLog::add_evaluation(double loss, double seconds) {
  history_.push_back({{"step", progress_.step()},
                      {"epoch", plan_.epochs_done(progress_.step())},
                      {"eval_loss", loss},
                      {"eval_ppl", perplexity(loss)},
                      {"eval_runtime", seconds}});
}

// transformers refuses a top-level key that it does not know.
std::string TrainingLog::trainer_state() const {
  // total_flos is the rule of thumb that transformers uses, and not the exact count behind utilisation.
  constexpr double flops_for_each_parameter_and_token = 6;
  const proto::BestEvaluation& best = progress_.best();
  const bool has_best = best.step() > 0;
  // The file is published, so it names the checkpoint without its path.
  const std::string best_name = fmt::format("checkpoint-{}", best.step());
  Json state = {{"global_step", progress_.step()},
                {"epoch", plan_.epochs_done(progress_.step())},
                {"max_steps", plan_.total_steps()},
                {"num_train_epochs", plan_.epochs_begun_at_end()},
                {"logging_steps", plan_.logging_interval()},
                {"eval_steps", plan_.evaluation_interval()},
                {"save_steps", plan_.save_interval()},
                {"train_batch_size", plan_.micro_batch_size()},
                {"total_flos", flops_for_each_parameter_and_token * static_cast<double>(parameters_) *
                                   static_cast<double>(progress_.tokens_total())},
                {"num_input_tokens_seen", progress_.tokens_total()},
                {"best_global_step", has_best ? Json(best.step()) : Json()},
                {"best_metric", has_best ? Json(best.metric()) : Json()},
                {"best_model_checkpoint", has_best && plan_.saves_checkpoints() ? Json(best_name) : Json()},
                {"trial_name", nullptr},
                {"trial_params", nullptr},
                {"is_hyper_param_search", false},
                {"is_local_process_zero", true},
                {"is_world_process_zero", true},
                {"stateful_callbacks", Json::object()},
                {"log_history", history_}};
  if (!tracker_id_.empty()) state[Json::json_pointer(tracker_id_place)] = tracker_id_;
  return state.dump(2) + "\n";
}

}  // namespace zrun
