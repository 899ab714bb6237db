#include "runtime/saver.h"

#include "runtime/job.h"

namespace zrun {
namespace {

bool same_folder(const Path& a, const Path& b) {
  std::error_code missing;
  return std::filesystem::equivalent(a, b, missing);
}

proto::Manifest make_manifest(const RunSetup& setup, const TrainingLog& log,
                              const std::vector<std::string>& records) {
  proto::Manifest manifest;
  *manifest.mutable_progress() = log.progress();
  *manifest.mutable_run() = setup.facts(static_cast<int>(records.size()));
  for (const Parameter& parameter : setup.model.parameters.layout.parameters()) {
    proto::TensorRecord& tensor = *manifest.add_tensors();
    tensor.set_name(parameter.info.name);
    tensor.mutable_shape()->Assign(parameter.info.shape.begin(), parameter.info.shape.end());
  }
  for (const std::string& bytes : records) {
    proto::Manifest record;
    expect(record.ParseFromString(bytes), "a rank's record of its files");
    merge_file_records(manifest, record);
  }
  return manifest;
}

}  // namespace

Saver::Saver(const Config& config, Communicator& communicator, FileSystem& files)
    : config_(config), communicator_(communicator), files_(files), folder_(files, config.output_dir) {
  const Path probe = folder_.staging() / "probe";
  on_first_rank(communicator_, [&] {
    try {
      claim_folder();
      folder_.begin_staging();
      write_file(files_, probe, "zrun");
    } catch (const SystemError& error) {
      throw InputError("output_dir is not usable: {}", error.what());
    }
  });
  on_every_rank(communicator_, [&] {
    if (files_.exists(probe)) return;
    throw InputError("this rank does not see output_dir {}; put it on a file system that all hosts share",
                     folder_.path().string());
  });
  on_first_rank(communicator_, [&] { folder_.discard_staging(); });
}

void Saver::claim_folder() {
  files_.make_folders(folder_.path());
  lock_ = FileLock::try_for(folder_.path());
  if (!lock_) {
    throw InputError("another job is writing to output_dir {}; wait for it, or choose another",
                     folder_.path().string());
  }
  folder_.recover();
  refuse_to_overwrite();
}

bool Saver::resumes_in_place() const {
  return config_.resume_from_checkpoint &&
         same_folder(*config_.resume_from_checkpoint / "..", folder_.path());
}

void Saver::refuse_to_overwrite() const {
  const std::vector<int64_t> steps = folder_.checkpoint_steps();
  const auto is_base_model = [&](int64_t step) {
    return same_folder(config_.base_model, folder_.checkpoint(step));
  };
  if (same_folder(config_.base_model, folder_.path()) ||
      (!resumes_in_place() && std::ranges::any_of(steps, is_base_model))) {
    throw InputError("output_dir {} holds base_model, which the run would replace; choose another",
                     folder_.path().string());
  }
  if (config_.overwrite_output_dir || resumes_in_place() || (steps.empty() && !folder_.holds_model())) return;
  const std::string resume = steps.empty() ? ""
                                           : fmt::format("continue with --resume_from_checkpoint={}, ",
                                                         folder_.checkpoint(steps.back()).string());
  throw InputError(
      "output_dir {} holds an earlier run's results; {}choose another folder, or replace them with "
      "--overwrite_output_dir=true",
      folder_.path().string(), resume);
}

void Saver::remove_earlier_checkpoints() {
  on_first_rank(communicator_, [&] {
    if (!config_.overwrite_output_dir || resumes_in_place()) return;
    for (const int64_t step : folder_.checkpoint_steps()) folder_.remove_checkpoint(step);
  });
}

void Saver::stage(Contents contents, const RunSetup& setup, const TrainingLog& log, const RankState& state) {
  const ModelFiles model(setup.model.parameters.layout.tensors(), config_.weight_type());
  FolderWriter writer(files_, folder_.staging());
  try {
    on_first_rank(communicator_, [&] {
      folder_.begin_staging();
      for (const auto& [name, text] : setup.model.companion_files) writer.write_whole_file(name, text);
      writer.write_whole_file(trainer_state_name, log.trainer_state());
      writer.create_model_files(model);
    });
    on_every_rank(communicator_, [&] {
      writer.write_weights(model, state);
      if (contents == Contents::checkpoint) writer.write_shard(model, state);
    });
    if (contents == Contents::model) return;
    const std::vector<std::string> records = communicator_.exchange(writer.record().SerializeAsString());
    on_first_rank(communicator_, [&] {
      write_file(files_, folder_.staging() / manifest_name,
                 encode_manifest(make_manifest(setup, log, records)));
    });
  } catch (const SharedError&) {
    // The space is needed for the next try. If it cannot be freed, that is the error to report.
    on_first_rank(communicator_, [&] { folder_.discard_staging(); });
    throw;
  }
}

Path Saver::save_checkpoint(const RunSetup& setup, const TrainingLog& log, const RankState& state) {
  const int64_t step = log.progress().step();
  stage(Contents::checkpoint, setup, log, state);
  on_first_rank(communicator_, [&] {
    folder_.publish_checkpoint(step);
    if (config_.save_total_limit) folder_.keep_checkpoints(*config_.save_total_limit, step);
  });
  return folder_.checkpoint(step);
}

void Saver::save_model(const RunSetup& setup, const TrainingLog& log, const RankState& state) {
  stage(Contents::model, setup, log, state);
  on_first_rank(communicator_, [&] { folder_.publish_model(); });
}

}  // namespace zrun
