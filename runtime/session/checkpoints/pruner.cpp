#include "runtime/session/checkpoints/pruner.h"

#include <ranges>
#include <set>

#include "checkpoint/checkpoint_reader.h"

namespace zrun {

void Pruner::begin(Retention retention, const std::function<bool(const Path&)>& is_needed) {
  finish();
  try_to([&] {
    std::vector<int64_t> superseded;
    int64_t places = retention.count.value_or(std::numeric_limits<int64_t>::max());
    const std::vector<int64_t> steps = folder_.own_checkpoint_steps();
    bool keeps_proven = false;
    std::set<int64_t> best_steps;
    if (retention.best_step > 0 && std::ranges::binary_search(steps, retention.best_step)) {
      best_steps.insert(retention.best_step);
      --places;
    }
    for (const int64_t step : std::views::reverse(steps)) {
      if (step > retention.newest_step) continue;
      const bool has_place = step != retention.best_step && !folder_.is_rolling(step) && places-- > 0;
      const bool is_newest_proven = step <= retention.proven_step && !std::exchange(keeps_proven, true);
      const bool is_being_copied = is_needed(folder_.checkpoint(step));
      // A target copies a checkpoint together with the one that was the best at its step.
      if (is_being_copied && retention.best_step > 0) {
        best_steps.insert(read_manifest(files_, folder_.checkpoint(step)).progress().best().step());
      }
      if (has_place || is_newest_proven || step == retention.newest_step || is_being_copied ||
          best_steps.contains(step)) {
        continue;
      }
      superseded.insert(superseded.begin(), step);
    }
    if (!superseded.empty()) {
      work_ = std::async(std::launch::async, &Pruner::remove, this, superseded, std::move(retention));
    }
  });
}

// With save_only_model, the newest checkpoint cannot be resumed.
std::optional<int64_t> Pruner::newest_resumable_step(int64_t newest_step) const {
  const auto can_resume = [&](int64_t step) {
    return !CheckpointReader(files_, folder_.checkpoint(step)).manifest().weights_only();
  };
  if (can_resume(newest_step)) return newest_step;
  const std::vector<int64_t> steps = folder_.own_checkpoint_steps();
  for (const int64_t step : std::views::reverse(steps)) {
    try {
      if (step < newest_step && can_resume(step)) return step;
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

std::vector<Path> Pruner::remove(std::vector<int64_t> steps, const Retention& retention) const {
  const auto is_of_another_run = [&](int64_t step) {
    try {
      const std::string id = read_manifest(files_, folder_.checkpoint(step)).run().run_id();
      return !id.empty() && id != retention.run_id;
    } catch (const InputError&) {
      return true;
    }
  };
  std::erase(steps, newest_resumable_step(retention.newest_step));
  std::erase_if(steps, is_of_another_run);
  std::vector<Path> kept;
  for (const int64_t step : steps) {
    if (const std::optional<Path> folder = folder_.remove_checkpoint(folder_.checkpoint(step))) {
      kept.push_back(*folder);
    }
  }
  return kept;
}

void Pruner::finish() {
  if (!work_.valid()) return;
  try_to([&] {
    for (const Path& kept : work_.get()) {
      notify_(note("the files of a deleted checkpoint that zrun did not write are in {}", kept.string()));
    }
  });
}

void Pruner::try_to(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Error& error) {
    notify_(warning("old checkpoints were not deleted: {}", error.what()));
  }
}

}  // namespace zrun
