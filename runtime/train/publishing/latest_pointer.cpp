#include "runtime/train/publishing/latest_pointer.h"

#include "checkpoint/manifest.h"
#include "checkpoint/output_folder.h"
#include "hub_upload/down/downloads.h"

namespace zrun {
namespace {

constexpr int64_t pointer_format_version = 1;

std::string short_id(const hub::RemoteFile& manifest) { return hub::content_id(manifest).substr(0, 16); }

std::string describe_folder(const std::string& folder) {
  return folder.empty() ? "the checkpoint at its top" : folder;
}

bool came_before(const Json& pointer, const std::string& folder, const hub::RemoteFile& manifest) {
  return hub::text_member(hub::member(pointer, "earlier"), folder) == short_id(manifest);
}

}  // namespace

std::map<std::string, hub::RemoteFile> list_checkpoints(const hub::Listing& files) {
  std::map<std::string, hub::RemoteFile> manifests;
  for (const auto& [path, file] : files) {
    const std::string folder = Path(path).parent_path();
    if (Path(path).filename() == manifest_name && (folder.empty() || step_in_name(folder))) {
      manifests[folder] = file;
    }
  }
  return manifests;
}

int64_t reached_step(const hub::Snapshot& snapshot) {
  const Json pointer = hub::json_or_null(snapshot.text(latest_pointer_name));
  int64_t step = 0;
  for (const auto& [folder, manifest] : list_checkpoints(snapshot.files)) {
    if (!came_before(pointer, folder, manifest)) step = std::max(step, step_in_name(folder).value_or(0));
  }
  return step;
}

std::string write_latest_pointer(const std::string& folder, const hub::Listing& files) {
  Json earlier = Json::object();
  for (const auto& [other, manifest] : list_checkpoints(files)) {
    if (other != folder) earlier[other] = short_id(manifest);
  }
  return Json{{"format_version", pointer_format_version}, {"checkpoint", folder}, {"earlier", earlier}}.dump(
             2) +
         "\n";
}

std::string choose_latest(const hub::Snapshot& snapshot, const std::string& repo,
                          const std::function<int64_t()>& step_at_top) {
  const std::map<std::string, hub::RemoteFile> checkpoints = list_checkpoints(snapshot.files);
  if (checkpoints.empty()) {
    throw InputError(
        "{} has no {} at its top or in a checkpoint-STEP folder; name a repository that zrun or "
        "zupload has put a checkpoint in",
        repo, manifest_name);
  }
  const auto refuse = [&](std::string_view doubt) {
    return InputError("cannot tell which checkpoint of {} is the newest: {}; name one, as in hf://{}/{}",
                      repo, doubt, repo,
                      checkpoints.rbegin()->first.empty() ? "." : checkpoints.rbegin()->first);
  };
  const Json pointer = hub::json_or_null(snapshot.text(latest_pointer_name));
  std::string named = hub::text_member(pointer, "checkpoint");
  const bool has_pointer = snapshot.files.contains(std::string(latest_pointer_name));
  if (has_pointer &&
      (hub::integer_member(pointer, "format_version", 0) != pointer_format_version || !step_in_name(named))) {
    throw refuse(fmt::format("its {} is damaged, or from a later zrun", latest_pointer_name));
  }

  // A checkpoint that the pointer does not list was uploaded later, for example by zupload after a failed
  // upload.
  std::optional<std::pair<int64_t, std::string>> highest_later;
  for (const auto& [folder, manifest] : checkpoints) {
    if ((has_pointer && folder == named) || came_before(pointer, folder, manifest)) continue;
    const std::pair found{folder.empty() ? step_at_top() : step_in_name(folder).value_or(0), folder};
    highest_later = std::max(highest_later.value_or(found), found);
  }
  if (!highest_later) {
    if (checkpoints.contains(named)) return named;
    throw refuse(fmt::format("{}, the last that zrun uploaded, is gone", named));
  }
  if (has_pointer && highest_later->first <= step_in_name(named)) {
    throw refuse(fmt::format("zrun last uploaded {}, but {} came after it", named,
                             describe_folder(highest_later->second)));
  }
  return highest_later->second;
}

}  // namespace zrun
