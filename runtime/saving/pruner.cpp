#include "runtime/saving/pruner.h"

#include "checkpoint/checkpoint_reader.h"

namespace zrun {

void Pruner::begin(int64_t newest_step, int64_t count, const std::function<bool(const Path&)>& needed) {
  finish();
  try_to([&] {
    std::vector<int64_t> steps = folder_.own_checkpoint_steps();
    std::erase_if(steps, [&](int64_t step) { return step >= newest_step; });
    steps.resize(std::max<int64_t>(std::ssize(steps) - (count - 1), 0));
    std::erase_if(steps, [&](int64_t step) { return needed(folder_.checkpoint(step)); });
    if (steps.empty()) return;
    work_ = std::async(std::launch::async, [this, steps, newest_step] {
      const CheckpointReader newest(files_, folder_.checkpoint(newest_step));
      for (const int64_t step : steps) folder_.remove_checkpoint(folder_.checkpoint(step));
    });
  });
}

void Pruner::finish() {
  if (work_.valid()) try_to([&] { work_.get(); });
}

void Pruner::try_to(const std::function<void()>& work) const {
  try {
    work();
  } catch (const Error& error) {
    notify_(fmt::format("warning: old checkpoints were not deleted: {}", error.what()));
  }
}

}  // namespace zrun
