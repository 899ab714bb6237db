#include "cli/zckpt/opening.h"

#include <fmt/ranges.h>

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/output_folder.h"

namespace zrun::tools {

void require_checkpoint(FileSystem& files, const Path& folder) {
  if (folder.empty()) throw InputError("the checkpoint has an empty name; '.' is this folder");
  const std::string name = printable_line(folder.string());
  if (!files.exists(folder)) {
    throw InputError("{} does not exist; {}", name,
                     name.starts_with("hf://") ? "download it with 'zckpt pull' first"
                                               : "name a checkpoint folder that zrun or DeepSpeed wrote");
  }
  if (!files.exists(folder / ".")) throw InputError("{} is not a folder; name the checkpoint's folder", name);
  if (files.exists(folder / manifest_name) || deepspeed::is_checkpoint(files, folder)) return;

  const OutputFolder output(files, folder);
  const std::vector<int64_t> steps = output.checkpoint_steps();
  if (steps.empty()) {
    throw InputError(
        "{} has neither a {} nor DeepSpeed's files; name a checkpoint folder that zrun or DeepSpeed wrote",
        name, manifest_name);
  }
  throw InputError("{} is not a checkpoint, but holds {}: checkpoint-{}; name one, such as {}", name,
                   steps.size(), fmt::join(steps, ", checkpoint-"),
                   printable_line(output.checkpoint(steps.back()).string()));
}

std::unique_ptr<SavedState> open_for_values(FileSystem& files, const Path& folder, const Observer& observer) {
  require_checkpoint(files, folder);
  std::unique_ptr<SavedState> state = open_checkpoint(files, folder);
  const auto progress = [&](int64_t done, int64_t total) { observer.progress("verifying", done, total); };
  for (const Damage& damage :
       state->verify({.scope = Verification::Scope::what_reading_leaves, .progress = progress})) {
    if (damage.place == Damage::Place::state) {
      throw InputError("{}; copy it again, or use another checkpoint", damage.message);
    }
    observer.notify(warning("{}", damage.message));
  }
  return state;
}

}  // namespace zrun::tools
