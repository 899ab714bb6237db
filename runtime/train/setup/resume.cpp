#include "runtime/train/setup/resume.h"

#include "comm/every_rank.h"
#include "runtime/train/publishing/hub_checkpoint.h"
#include "runtime/train/setup/run_facts.h"

namespace zrun {
namespace {

Path fetch_together(const Config& config, const std::string& address, JobControl& job, Feedback& feedback) {
  const auto fetch = [&] {
    return fetch_checkpoint(address, config.saving.output_dir, feedback).filename().string();
  };
  return config.saving.output_dir / text_from_first_rank(job, fetch);
}

// The manifest of a checkpoint on the Hub, which is enough to set a run up before the download.
class AwaitedCheckpoint final : public SavedState {
 public:
  AwaitedCheckpoint(Path address, proto::Manifest manifest)
      : address_(std::move(address)), manifest_(std::move(manifest)) {}

  const Path& folder() const override { return address_; }
  const proto::Manifest& manifest() const override { return manifest_; }
  void read(const std::string& /*tensor*/, StateField /*field*/, int64_t /*first_element*/,
            std::span<float> /*values*/) override {
    fail();
  }
  std::string read_whole_file(std::string_view /*name*/) override { fail(); }
  std::vector<Damage> verify(const Verification& /*how*/) override { fail(); }

 private:
  [[noreturn]] void fail() const { throw SystemError("{} has not been downloaded", address_.string()); }

  Path address_;
  proto::Manifest manifest_;
};

bool follows_named_checkpoint(const Config& config, const proto::Manifest& manifest) {
  return setting_of(manifest, named_checkpoint_setting) == named_checkpoint_digest(config);
}

std::vector<int64_t> steps_after_named(const Config& config, const OutputFolder& folder, JobControl& job) {
  return Json::parse(text_from_first_rank(job, [&] {
    std::vector<int64_t> steps = folder.own_checkpoint_steps();
    std::erase_if(steps, [&](int64_t step) {
      try {
        return !follows_named_checkpoint(config, read_manifest(local_files(), folder.checkpoint(step)));
      } catch (const InputError&) {
        return true;
      }
    });
    return Json(steps).dump();
  }));
}

std::optional<WeightSource> await_checkpoint_beyond(int64_t step, bool names_folder, const Config& config,
                                                    JobControl& job, Feedback& feedback) {
  std::optional<RemoteCheckpoint> found;
  std::string address = text_from_first_rank(job, [&] {
    try {
      found =
          find_checkpoint_beyond(step, config.publishing.hub_model_id, config.saving.output_dir, feedback);
    } catch (const InputError&) {
      // The error advises naming a checkpoint, which this config has done.
      if (!config.saving.resume_from_checkpoint) throw;
    }
    return found && (!names_folder || follows_named_checkpoint(config, found->manifest)) ? found->address
                                                                                         : "";
  });
  if (address.empty()) return std::nullopt;
  proto::Manifest manifest;
  const std::string bytes =
      text_from_first_rank(job, [&] { return found ? found->manifest.SerializeAsString() : ""; });
  expect(manifest.ParseFromString(bytes), "a manifest from rank 0");
  return WeightSource{.checkpoint = std::make_unique<AwaitedCheckpoint>(address, std::move(manifest)),
                      .resumes_automatically = true,
                      .awaited_address = address};
}

}  // namespace

void fetch_awaited_checkpoint(RunSetup& setup, OutputClaim& claim, JobControl& job, Feedback& feedback) {
  WeightSource& source = setup.source;
  if (source.awaited_address.empty()) return;
  const std::string differences = differences_from_run(setup, source.checkpoint->manifest());
  if (!differences.empty()) throw AnotherRunOnHub(setup.config, differences);
  const Path folder = fetch_together(setup.config, std::exchange(source.awaited_address, ""), job, feedback);
  source.checkpoint =
      open_verified(folder, Verification::Scope::what_reading_leaves, Damage::Place::state, job, feedback);
  claim.continue_from(folder);
}

WeightSource choose_checkpoint(const Config& config, HubCheckpoints own_repository, CheckpointStore& store,
                               OutputClaim& claim, JobControl& job, Feedback& feedback) {
  std::optional<Path> named = config.saving.resume_from_checkpoint;
  const bool on_hub = named && is_on_hub(*named);
  std::vector<int64_t> steps;
  if (config.saving.auto_resume_from_checkpoints) {
    // As in axolotl, a folder that is named comes first, but a restart must not go back to it.
    const bool names_folder = named && !on_hub;
    steps = names_folder ? steps_after_named(config, store.folder(), job) : store.list();
    // An earlier checkpoint may have the optimizer state that a later one lacks.
    std::unique_ptr<SavedState> newest =
        store.open_newest(steps, feedback, &SavedState::require_optimizer_state);
    if (newest) claim.continue_from(newest->folder());
    if (config.resumes_from_hub() && own_repository == HubCheckpoints::considered) {
      const int64_t step = newest ? newest->manifest().progress().step() : 0;
      auto awaited = await_checkpoint_beyond(step, names_folder, config, job, feedback);
      if (awaited) return std::move(*awaited);
    }
    if (newest) return {.checkpoint = std::move(newest), .resumes_automatically = true};
    if (names_folder) steps.clear();
  }
  if (steps.empty()) {
    claim.continue_from(on_hub ? std::nullopt : named);
  } else if (!on_hub && !config.saving.overwrite_output_dir) {
    throw SharedError(ExitStatus::bad_input,
                      "no checkpoint in {} verifies; restore one, or start again with "
                      "--overwrite_output_dir=true",
                      config.saving.output_dir.string());
  }
  if (!named) return {};
  if (on_hub) {
    named = fetch_together(config, named->string(), job, feedback);
    claim.spare(*named);
  }
  return {.checkpoint = open_verified(*named, Verification::Scope::what_reading_leaves, Damage::Place::state,
                                      job, feedback)};
}

}  // namespace zrun
