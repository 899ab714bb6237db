#include "runtime/train/divergence.h"

#include "checkpoint/weight_digest.h"
#include "runtime/train/objectives/cross_entropy.h"

namespace zrun {
namespace {

constexpr std::string_view way_out =
    "check the weights and the data, or resume from an earlier checkpoint with a lower learning_rate";

// From 2^64 on, a square overflows. The norms then give zeros, and the loss looks sound again.
std::string first_overflowing_tensor(const Engine& engine) {
  std::vector<std::byte> bytes;
  for (const StateSlice& slice : engine.owned_slices()) {
    bool is_sound = true;
    for_each_chunk({0, slice.elements.size()}, extent_elements, [&](Range part) {
      bytes.resize(stored_bytes(slice.weights.type, part.size()));
      engine.stream().download(slice.weights.slice(part), bytes);
      is_sound = is_sound && all_below(64, slice.weights.type, bytes);
    });
    if (!is_sound) return engine.sharding().layout->parameters()[slice.parameter].info.name;
  }
  return "";
}

// On the step's first micro-batch, which is the same at any number of ranks.
bool has_finite_loss(const Batches& batches, Session& session, int64_t step) {
  return std::isfinite(session.forward(CrossEntropy(batches.for_step(step)), {0, 1}).front());
}

}  // namespace

// A single bad batch is skipped, but weights that are not finite never recover.
std::string divergence_in_steps(const RunSetup& setup, const proto::Progress& progress) {
  constexpr int64_t most_skips = 20;
  const Config& config = setup.config;
  const int64_t step = progress.step();
  const bool is_last = step == setup.plan().total_steps();
  if (progress.skips_in_a_row() >= (is_last ? std::min<int64_t>(step, 2) : most_skips)) {
    return fmt::format("every step from {} on had a loss or gradient that is not finite; {}",
                       step - progress.skips_in_a_row() + 1, way_out);
  }
  if (const int64_t skipped = step - progress.updates(); is_last && skipped > progress.updates()) {
    return fmt::format("{} of {} had a loss or gradient that is not finite; {}", skipped,
                       format_count(step, "step"), way_out);
  }
  if (config.optimizer.loss_watchdog_threshold &&
      progress.high_losses_in_a_row() >= config.optimizer.loss_watchdog_patience) {
    return fmt::format(
        "the loss was above loss_watchdog_threshold ({}) in {} up to step {}; resume from an earlier "
        "checkpoint "
        "with a lower learning_rate, or raise the threshold",
        *config.optimizer.loss_watchdog_threshold, format_count(progress.high_losses_in_a_row(), "step"),
        step);
  }
  return "";
}

std::string divergence_in_weights(const Batches& batches, Session& session) {
  const int64_t last = session.steps();
  for (const std::string& name :
       session.hardware().job().exchange(first_overflowing_tensor(session.engine()))) {
    if (name.empty()) continue;
    return fmt::format("after step {}, {} is not finite, or so large that it overflows; {}", last, name,
                       way_out);
  }
  // Finite weights can still be large enough to overflow. The last batch alone may just be a bad one.
  if (has_finite_loss(batches, session, last) || (last > 1 && has_finite_loss(batches, session, last - 1))) {
    return "";
  }
  return fmt::format("after step {}, the model's loss is not finite; {}", last, way_out);
}

}  // namespace zrun
