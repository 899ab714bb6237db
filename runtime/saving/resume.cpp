#include "runtime/saving/resume.h"

#include "runtime/job.h"
#include "runtime/publishing/hub_checkpoint.h"
#include "runtime/saving/verified_checkpoint.h"

namespace zrun {
namespace {

Path fetch_together(const Config& config, const std::string& address, Communicator& communicator,
                    ProgressDisplay& display) {
  const auto fetch = [&] {
    return fetch_checkpoint(address, config.output_dir, display).filename().string();
  };
  return config.output_dir / text_from_first_rank(communicator, fetch);
}

}  // namespace

WeightSource choose_checkpoint(const Config& config, OutputClaim& claim, Communicator& communicator,
                               ProgressDisplay& display) {
  std::optional<Path> named = config.resume_from_checkpoint;
  const bool on_hub = named && is_on_hub(*named);
  std::vector<int64_t> steps;
  // As in axolotl, a folder that is named comes first. The Hub is for a machine that has nothing sound.
  if (config.auto_resume_from_checkpoints && (!named || on_hub)) {
    const OutputFolder& folder = claim.folder();
    steps = list_together(folder, communicator);
    const auto open = [&](const Path& path) {
      auto checkpoint =
          open_verified(path, Verification::Scope::all, Damage::Place::header, communicator, display);
      // An earlier checkpoint may have what this one lacks.
      on_every_rank(communicator, [&] { checkpoint->require_optimizer_state(); });
      claim.continue_from(path);
      return checkpoint;
    };
    if (auto newest = open_newest(folder, steps, open, display)) {
      return {.checkpoint = std::move(newest), .resumes_automatically = true};
    }
  }
  if (steps.empty()) {
    claim.continue_from(on_hub ? std::nullopt : named);
  } else if (!on_hub && !config.overwrite_output_dir) {
    throw SharedError(ExitStatus::bad_input,
                      fmt::format("no checkpoint in {} verifies; restore one, or start again with "
                                  "--overwrite_output_dir=true",
                                  config.output_dir.string()));
  }
  if (!named) return {};
  if (on_hub) {
    named = fetch_together(config, named->string(), communicator, display);
    claim.spare(*named);
  }
  return {.checkpoint = open_verified(*named, Verification::Scope::what_reading_leaves, Damage::Place::state,
                                      communicator, display)};
}

}  // namespace zrun
