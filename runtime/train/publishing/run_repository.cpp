#include "runtime/train/publishing/run_repository.h"

#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "core/file_names.h"
#include "hub_upload/down/downloads.h"
#include "runtime/train/publishing/hub_checkpoint.h"
#include "runtime/train/publishing/latest_pointer.h"
#include "runtime/train/publishing/loss_curve.h"

namespace zrun {
namespace {

constexpr int64_t run_record_version = 1;

std::string folder_of_step(int64_t step) { return fmt::format("checkpoint-{}", step); }

bool holds_model(const hub::Listing& files) {
  return std::ranges::any_of(files, [](const auto& file) {
    return is_config_file(file.first) || (is_result_file(file.first) && file.first.ends_with(".safetensors"));
  });
}

// Two logs are from the same run if their losses agree at all common steps, since any difference changes the
// loss.
bool are_of_one_run(const Json& one_state, const Json& other_state) {
  std::map<double, double> losses;
  for (const LossPoint& point : read_losses(hub::member(one_state, "log_history"), "loss")) {
    if (std::isfinite(point.loss)) losses[point.step] = point.loss;
  }
  bool has_common_step = false;
  for (const LossPoint& point : read_losses(hub::member(other_state, "log_history"), "loss")) {
    const auto same_step = losses.find(point.step);
    if (same_step == losses.end()) continue;
    if (same_step->second != point.loss) return false;
    has_common_step = true;
  }
  return has_common_step;
}

// The card gets its own commit, because someone may edit README.md during the hours that the model's upload
// takes.
void upload_card(const RunRepository::Access& access, const ModelCard& card) {
  const std::string readme(readme_name);
  hub::UploadRequest request = access.target;
  const hub::Snapshot now =
      hub::take_snapshot(access.settings, request.repo(), request.revision, {readme_name}, access.observer);
  if (now.files.contains(readme) && !is_unedited_card(now.text(readme))) {
    return access.observer.notify(note("{} keeps its {}, because zrun did not write it or it has been edited",
                                       request.repo_name, readme));
  }
  request.commit_message = "Upload the model card";
  request.texts[readme] = card.readme;
  if (!card.loss_curve.empty()) request.texts[std::string(loss_curve_name)] = card.loss_curve;
  hub::upload(access.settings, request, access.observer);
}

}  // namespace

std::optional<RunRecord> RunRecord::parse(std::string_view text) {
  const Json fields = hub::json_or_null(text);
  if (hub::integer_member(fields, "format_version", 0) != run_record_version) return std::nullopt;
  try {
    return RunRecord{fields.at("run_id"), fields.at("checkpoint_steps"), fields.at("model_step"),
                     fields.at("model_files"), fields.at("superseded")};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string RunRecord::text() const {
  const OrderedJson fields{{"format_version", run_record_version}, {"run_id", run_id},
                           {"checkpoint_steps", checkpoint_steps}, {"model_step", model_step},
                           {"model_files", model_files},           {"superseded", superseded}};
  return fields.dump(2) + "\n";
}

RunRepository::RunRepository(const Config& config, PublishedRun run)
    : config_(config), run_(std::move(run)), budget_(config, run_.checkpoint_bytes, run_.model_bytes) {}

void RunRepository::require_overwrite(std::string_view contents, std::string_view advice) const {
  if (config_.publishing.hub_overwrite) return;
  throw InputError("{} holds {}; {}choose another hub_model_id, or replace that with --hub_overwrite=true",
                   config_.publishing.hub_model_id, contents, advice);
}

// A repository that zupload or an earlier release filled has no run record, so compare the training logs
// instead.
bool RunRepository::continues_unrecorded_run(const Access& access, const hub::Snapshot& now) const {
  if (run_.resumed_log.empty()) return false;
  for (const auto& [folder, manifest] : list_checkpoints(now.files)) {
    if (has_manifest(run_.resumed_folder, manifest)) return true;
  }
  const int64_t step = reached_step(now);
  const std::string path = Path(step > 0 ? folder_of_step(step) : "") / trainer_state_name;
  const hub::Snapshot log =
      hub::take_snapshot(access.settings, access.target.repo(), now.commit, {path}, access.observer);
  return are_of_one_run(hub::json_or_null(log.text(path)), hub::json_or_null(run_.resumed_log));
}

void RunRepository::remove_checkpoint(Draft& draft, const std::string& folder, bool frees) const {
  const hub::Listing& files = draft.now.files;
  const std::string prefix = folder + "/";
  for (auto file = files.lower_bound(prefix); file != files.end() && file->first.starts_with(prefix);
       ++file) {
    const std::string name = file->first.substr(prefix.size());
    if (!is_result_file(name) && !is_remote_code(name)) continue;
    draft.removed.insert(file->first);
    if (frees && !file->second.sha256.empty()) draft.record.superseded.insert(file->second.sha256);
  }
}

// `checkpoint_step` is set if the commit adds a checkpoint, which will then be the newest.
RunRepository::Draft RunRepository::begin_commit(const Access& access,
                                                 std::optional<int64_t> checkpoint_step) const {
  const hub::UploadRequest& target = access.target;
  hub::prepare_repository(access.settings, target, access.observer);
  Draft draft{hub::take_snapshot(access.settings, target.repo(), target.revision,
                                 {run_record_name, latest_pointer_name}, access.observer)};
  const std::map<std::string, hub::RemoteFile> checkpoints = list_checkpoints(draft.now.files);
  const int64_t reached = reached_step(draft.now);
  RunRecord& record = draft.record = RunRecord::parse(draft.now.text(run_record_name)).value_or(RunRecord{});

  int64_t last_kept_step = std::numeric_limits<int64_t>::max();
  if (record.run_id != run_.id) {
    record = {.run_id = run_.id, .model_files = record.model_files};
    const bool is_recorded = draft.now.files.contains(std::string(run_record_name));
    if (!is_recorded && continues_unrecorded_run(access, draft.now)) {
      if (reached > 0) record.checkpoint_steps.insert(reached);
    } else if (!checkpoints.empty() || holds_model(draft.now.files)) {
      require_overwrite(checkpoints.empty() ? "another model" : "checkpoints of another run", "");
      last_kept_step = -1;
      draft.removed.emplace(latest_pointer_name);
    }
    // A run takes over the top-level model files only at this point. Files that others add later are kept.
    const bool holds_model_at_top = holds_model(draft.now.files);
    if (!holds_model_at_top) record.model_files.clear();
    for (const auto& [path, file] : draft.now.files) {
      if (is_result_file(path) && (last_kept_step < 0 || holds_model_at_top)) record.model_files.insert(path);
    }
  }
  const std::string_view resume_advice =
      config_.resumes_from_hub() ? "" : "resume from there with --auto_resume_from_checkpoints=true, ";
  if (last_kept_step >= 0 && checkpoint_step && *checkpoint_step < reached) {
    require_overwrite(
        fmt::format("this run up to step {}, which is beyond step {}", reached, *checkpoint_step),
        resume_advice);
    last_kept_step = *checkpoint_step;
    record.model_step = 0;
  }
  if (record.model_step > run_.total_steps) {
    require_overwrite(fmt::format("this run's model of the later step {}", record.model_step), "");
  }
  for (const auto& [folder, manifest] : checkpoints) {
    if (step_in_name(folder) > last_kept_step) remove_checkpoint(draft, folder, false);
  }
  std::erase_if(record.checkpoint_steps, [&](int64_t step) {
    return step > last_kept_step || !checkpoints.contains(folder_of_step(step));
  });
  return draft;
}

void RunRepository::commit(const Access& access, const Draft& draft, hub::UploadRequest request) {
  RunRecord record = draft.record;
  std::erase_if(record.superseded, [&](const std::string& digest) { return freed_.contains(digest); });
  request.texts[std::string(run_record_name)] = record.text();
  request.removed = draft.removed;
  for (const std::string_view name : {run_record_name, latest_pointer_name}) {
    const auto found = draft.now.files.find(std::string(name));
    if (!request.texts.contains(std::string(name))) continue;
    request.expected_ids[std::string(name)] =
        found == draft.now.files.end() ? "" : hub::content_id(found->second);
  }
  if (hub::upload(access.settings, request, access.observer).committed) commits_.spend(hub::now_s());
  to_free_ = std::move(record.superseded);
}

void RunRepository::commit_checkpoint(const Access& access, Draft draft, const Path& checkpoint,
                                      int64_t step) {
  const std::string folder = folder_of_step(step);
  hub::UploadRequest request = access.target;
  request.commit_message = "Upload " + folder;
  PublishedFiles::of_checkpoint(checkpoint).add_to(request, folder);
  remove_checkpoint(draft, folder, false);  // A run with more ranks may have saved this step.

  const bool keeps_all =
      config_.publishing.hub_strategy.value_or(HubStrategy::all_checkpoints) == HubStrategy::all_checkpoints;
  const int64_t most =
      config_.publishing.hub_total_limit.value_or(keeps_all ? std::numeric_limits<int64_t>::max() : 1);
  std::set<int64_t>& steps = draft.record.checkpoint_steps;
  steps.insert(step);
  const int64_t best = best_step_at(checkpoint);
  for (const int64_t old : std::set(steps)) {
    if (std::ssize(steps) <= most || old >= step || old == best) continue;
    remove_checkpoint(draft, folder_of_step(old), config_.publishing.hub_total_limit.has_value());
    steps.erase(old);
  }
  hub::Listing staying = draft.now.files;
  for (const std::string& path : draft.removed) staying.erase(path);
  request.texts[std::string(latest_pointer_name)] = write_latest_pointer(folder, staying);
  commit(access, draft, std::move(request));
}

int64_t RunRepository::best_step_at(const Path& checkpoint) const {
  return config_.saves_best() ? read_manifest(local_files(), checkpoint).progress().best().step() : 0;
}

// A run that resumes on another machine needs its best checkpoint too, which may have been skipped.
bool RunRepository::commit_earlier_best(const Access& access, const Draft& draft, const Path& checkpoint,
                                        int64_t step) {
  const int64_t best = best_step_at(checkpoint);
  if (best == 0 || best == step || best <= reached_step(draft.now)) return false;
  const Path folder = checkpoint.parent_path() / folder_of_step(best);
  if (!local_files().exists(folder / manifest_name)) return false;
  commit_checkpoint(access, draft, folder, best);
  if (storage_) storage_->used_bytes += budget_.save_bytes();
  return true;
}

void RunRepository::commit_model(const Access& access, Draft draft, const PublishedFiles& files,
                                 int64_t step) {
  hub::UploadRequest request = access.target;
  request.commit_message =
      step < run_.total_steps ? fmt::format("Upload the model of step {}", step) : "Upload the model";
  files.add_to(request, "");
  RunRecord& record = draft.record;
  // An adapter is of no use without its base.
  const bool joins_base = config_.adapter.enabled && publishes_to_base(config_);
  const bool frees = config_.publishing.hub_total_limit && config_.publishing.publishes_unfinished_models() &&
                     record.model_step > 0 && record.model_step < step;
  for (const auto& [path, file] : draft.now.files) {
    const bool is_listed = record.model_files.contains(path);
    if (!joins_base && is_listed) draft.removed.insert(path);
    if (!joins_base && !is_listed && is_result_file(path) && !files.names.contains(path)) {
      access.observer.notify(note("{} keeps {}, which is not from this run but may be loaded with its model",
                                  config_.publishing.hub_model_id, printable_line(path)));
    }
    if (frees && is_listed && !file.sha256.empty()) record.superseded.insert(file.sha256);
  }
  record.model_step = step;
  record.model_files = files.names;
  commit(access, draft, std::move(request));
}

// The run record lists the superseded files, so if the job is killed here, the next commit tries again.
void RunRepository::free_superseded(const Access& access) {
  if (!config_.publishing.hub_total_limit || to_free_.empty()) return;
  try {
    const hub::FreedStorage freed =
        hub::free_large_files(access.settings, access.target.repo(), to_free_, access.observer);
    if (storage_) storage_->used_bytes -= freed.bytes;
    freed_ = std::exchange(to_free_, {});
    for (const std::string& digest : freed.spared) freed_.erase(digest);
  } catch (const hub::RequestError& refusal) {
    access.observer.notify(warning("older checkpoints still take storage: {}", refusal.what()));
  }
}

// Other jobs use the account too, and the Hub's count may lag behind ours.
std::optional<int64_t> RunRepository::ask_for_room(const Access& access) {
  if (storage_ && !room_on_hub(config_, *storage_)) return std::nullopt;
  const hub::Storage counted = storage_.value_or(hub::Storage{});
  hub::Storage& found = storage_.emplace(hub::ask_for_storage(
      access.settings, access.target.repo(), !access.target.make_public, access.observer, counted.user));
  found.used_bytes = std::max(found.used_bytes, counted.used_bytes);
  return room_on_hub(config_, found);
}

int64_t RunRepository::saves_after(int64_t step) const {
  if (!config_.publishing.publishes_saves() || run_.save_interval == 0 || step >= run_.total_steps) return 0;
  return ceil_div(run_.total_steps, run_.save_interval) - (step / run_.save_interval);
}

std::string RunRepository::check(const Access& access) {
  const Draft draft =
      begin_commit(access, config_.publishes_checkpoints() ? std::optional(run_.first_step) : std::nullopt);
  const std::optional<int64_t> room = ask_for_room(access);
  if (draft.record.model_step == run_.total_steps) return "the model is there already";
  // After a resume, the storage in use may include this run's own partly uploaded model.
  if (run_.first_step == 0 && room && *room < budget_.model_bytes()) {
    throw InputError("{}; free some storage, or set the account's true limit with hub_storage_limit",
                     budget_.forecast(0, room));
  }
  return budget_.forecast(saves_after(run_.first_step), room);
}

bool RunRepository::admits(const Access& access, const Draft& draft, int64_t step, int64_t saves_left) {
  if (saves_left > 1 && !commits_.allows(hub::now_s())) {
    access.observer.notify(note("some saves are not uploaded, to stay under the Hub's limit on commits"));
    return false;
  }
  const std::optional<int64_t> room = ask_for_room(access);
  const std::set<int64_t>& held = draft.record.checkpoint_steps;
  const StorageBudget::Moment moment{
      .step = step,
      .sent_step = held.empty() ? draft.record.model_step : *held.rbegin(),
      .total_steps = run_.total_steps,
      .saves_left = saves_left,
      .saves_held = std::max<int64_t>(std::ssize(held), draft.record.model_step > 0 ? 1 : 0)};
  if (!room || budget_.admits(moment, *room)) return true;
  access.observer.notify(
      note("some saves are not uploaded, to leave storage on the Hub for the final model"));
  return false;
}

std::string RunRepository::send_save(const Access& access, const Path& checkpoint, bool is_last) {
  const int64_t step = step_in_name(checkpoint.filename().string()).value_or(0);
  const bool is_whole = config_.publishes_checkpoints();
  Draft draft = begin_commit(access, is_whole ? std::optional(step) : std::nullopt);
  const bool sends_model = config_.publishing.publishes_unfinished_models() &&
                           step > draft.record.model_step && step < run_.total_steps;
  if (!is_whole && !sends_model) return "";
  const bool is_new = !is_whole || !draft.record.checkpoint_steps.contains(step);
  // In the worst case, a rolling checkpoint follows every step.
  const bool is_rolling = local_files().exists(checkpoint / rolling_mark_name);
  const int64_t saves_left = 1 + (is_rolling ? run_.total_steps - step : saves_after(step));
  if (is_new && !admits(access, draft, step, is_last ? 1 : saves_left)) return "";

  if (is_whole && commit_earlier_best(access, draft, checkpoint, step)) draft = begin_commit(access, step);
  if (is_whole) commit_checkpoint(access, draft, checkpoint, step);
  if (sends_model) {
    commit_model(access, is_whole ? begin_commit(access, step) : draft,
                 PublishedFiles::of_model_in_checkpoint(checkpoint), step);
  }
  if (is_new && storage_) storage_->used_bytes += budget_.save_bytes();
  free_superseded(access);
  return is_whole
             ? fmt::format("hf://{}/{}", config_.publishing.hub_model_id, folder_of_step(step))
             : fmt::format("{}/{}, as its model", access.settings.endpoint, config_.publishing.hub_model_id);
}

std::string RunRepository::send_model(const Access& access, const std::optional<ModelCard>& card) {
  commit_model(access, begin_commit(access, std::nullopt),
               PublishedFiles::of_model(config_.saving.output_dir), run_.total_steps);
  if (card) upload_card(access, *card);
  free_superseded(access);
  return fmt::format("{}/{}", access.settings.endpoint, config_.publishing.hub_model_id);
}

}  // namespace zrun
