#include "runtime/saver.h"

#include "runtime/job.h"
#include "runtime/run_facts.h"

namespace zrun {
namespace {

proto::Manifest make_manifest(const RunSetup& setup, const TrainingLog& log,
                              const std::vector<std::string>& records) {
  proto::Manifest manifest;
  *manifest.mutable_progress() = log.progress();
  *manifest.mutable_run() = describe_run(setup, static_cast<int>(records.size()));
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

Saver::Saver(const Config& config, Communicator& communicator, FileSystem& files, Notify notify)
    : config_(config),
      communicator_(communicator),
      files_(files),
      notify_(std::move(notify)),
      folder_(files, config.output_dir) {
  const Path probe = folder_.staging() / "probe";
  on_first_rank(communicator_, [&] {
    try {
      claim_.emplace(config, files);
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

void Saver::make_way() {
  on_every_rank(communicator_, [&] {
    if (claim_) claim_->make_way(notify_);
  });
}

void Saver::try_to(std::string_view action, const std::function<void()>& collective_work) {
  try {
    collective_work();
  } catch (const SharedError& error) {
    notify_(fmt::format("warning: {} failed, and the run goes on: {}", action, error.what()));
  }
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

void Saver::save_checkpoint(const RunSetup& setup, const TrainingLog& log, const RankState& state) {
  const int64_t step = log.progress().step();

  try_to(fmt::format("saving the checkpoint of step {}", step), [&] {
    stage(Contents::checkpoint, setup, log, state);
    on_first_rank(communicator_, [&] { folder_.publish_checkpoint(step); });
    saved_step_ = step;
    pruning_due_ = true;
    notify_("saved " + folder_.checkpoint(step).string());
  });
}

void Saver::prune_checkpoints() {
  if (!std::exchange(pruning_due_, false)) return;
  try_to("deleting an old checkpoint", [&] {
    on_first_rank(communicator_, [&] {
      if (config_.save_total_limit) folder_.keep_newest_checkpoints(*config_.save_total_limit);
    });
  });
}

void Saver::save_model(const RunSetup& setup, const TrainingLog& log, const RankState& state) {
  stage(Contents::model, setup, log, state);
  on_first_rank(communicator_, [&] { folder_.publish_model(); });
  try_to("deleting an earlier run's checkpoints", [&] {
    on_every_rank(communicator_, [&] {
      if (claim_) claim_->finish(notify_);
    });
  });
}

}  // namespace zrun
