#include <fmt/ranges.h>

#include "checkpoint/deepspeed/deepspeed.h"
#include "checkpoint/output_folder.h"
#include "cli/zckpt/tools.h"

namespace zrun::tools {

Contents::Contents(const proto::Manifest& manifest) {
  for (const proto::TensorRecord& tensor : manifest.tensors()) {
    parameters += tensors.emplace_back(info_of(tensor)).elements();
  }
  has_moments = !manifest.weights_only();
  is_deepspeed = manifest.run().zrun_version().empty();
  if (is_deepspeed) {
    has_master = setting_of(manifest, "bf16") != "false";
    weight_type = has_master ? DType::bf16 : DType::f32;
  }
  for (const proto::FileRecord& file : manifest.files()) {
    for (const proto::Extent& extent : file.extents()) {
      const proto::TensorPart& part = extent.part();
      const DType type = type_of(part).value_or(DType::f32);
      if (part.field() == proto::TensorPart::WEIGHTS) weight_type = type;
      if (part.field() == proto::TensorPart::EXP_AVG) moment_type = type;
      if (part.field() == proto::TensorPart::MASTER) has_master = true;
    }
  }
}

void require_checkpoint(FileSystem& files, const Path& folder) {
  if (folder.empty()) throw InputError("the checkpoint has an empty name; use '.' for the current folder");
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
