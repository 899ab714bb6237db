#include "cli/track/track.h"

#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "core/feedback.h"
#include "core/hash.h"
#include "runtime/train/reporting/trackers.h"
#include "runtime/train/reporting/training_log.h"

namespace zrun {
namespace {

// A run that did not finish has its log only in checkpoints, and the final one may be an earlier run's.
Path newest_log(const Path& output_dir) {
  const OutputFolder folder(local_files(), output_dir);
  Path final_log = output_dir / trainer_state_name;
  if (local_files().exists(final_log) && !folder.is_model_outdated()) return final_log;
  const std::vector<int64_t> steps =
      local_files().exists(output_dir) ? folder.checkpoint_steps() : std::vector<int64_t>();
  if (!steps.empty()) return folder.checkpoint(steps.back()) / trainer_state_name;
  if (local_files().exists(final_log)) return final_log;
  throw InputError("{} has no {} and no checkpoint; set output_dir to the folder of the run",
                   output_dir.string(), trainer_state_name);
}

}  // namespace

Path track(const Config& config, const Console& console) {
  if (!config.tracking.has_tracker()) {
    throw InputError("the config turns no tracker on; set wandb_project or mlflow_experiment_name");
  }
  const Path path = newest_log(config.saving.output_dir);
  const Json state = read_json_object(path, gibi);
  const JsonFields fields(state, path.string());
  const Json& history = fields.array("log_history");
  std::string id = tracker_id_in(state);
  // The first entry's timings tell runs apart, so a run without an id still gets the same one each time.
  if (id.empty()) id = to_hex(sha256(history.empty() ? state.dump() : history.front().dump())).substr(0, 16);

  Feedback feedback(console);
  const bool is_final = path == config.saving.output_dir / trainer_state_name;
  const ExitStatus status = Trackers(config.tracking, id, history, feedback.notify)
                                .finish(is_final ? TrackedEnding::finished : TrackedEnding::stopped);
  if (status == ExitStatus::done) return path;
  throw Error(status, fmt::format("the log in {} was not sent in full", path.string()));
}

}  // namespace zrun
