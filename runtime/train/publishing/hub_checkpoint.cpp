#include "runtime/train/publishing/hub_checkpoint.h"

#include "checkpoint/output_folder.h"
#include "checkpoint/saved_state.h"
#include "core/hash.h"
#include "hub_upload/api/digests.h"
#include "hub_upload/down/downloads.h"
#include "hub_upload/pull.h"
#include "hub_upload/transfer_display.h"
#include "runtime/train/publishing/latest_pointer.h"

namespace zrun {
namespace {

struct Address {
  hub::RepoId repo;
  std::string revision = "main";
  std::optional<std::string> folder;  // Empty for the top; absent for the newest checkpoint.
};

// hf://ORG/REPO[/FOLDER][@REVISION], or hf://ORG/REPO@REVISION/checkpoint-STEP as the official client has it.
Address parse_address(std::string_view text) {
  text.remove_prefix(std::string_view("hf://").size());
  while (text.ends_with('/')) text.remove_suffix(1);
  const size_t at = text.find('@');
  const std::string_view path = text.substr(0, at);
  const size_t name_end = path.find('/', path.find('/') + 1);
  Address address{.repo = {std::string(path.substr(0, name_end))}};
  if (name_end != std::string_view::npos) address.folder = path.substr(name_end + 1);
  if (address.folder == ".") address.folder = "";
  if (at == std::string_view::npos) return address;
  address.revision = text.substr(at + 1);
  const size_t slash = address.revision.rfind('/');
  if (!address.folder && slash != std::string::npos && step_in_name(address.revision.substr(slash + 1))) {
    address.folder = address.revision.substr(slash + 1);
    address.revision.resize(slash);
  }
  return address;
}

// The others are small files, which people edit and which a resume can do without.
bool holds_tensors(const proto::FileRecord& file) { return file.name().ends_with(".safetensors"); }

class Fetch {
 public:
  Fetch(Address address, hub::HubSettings settings, const Path& output_dir, Feedback& feedback)
      : address_(std::move(address)),
        output_(files_, output_dir),
        downloads_(output_dir / ".zrun-download"),
        feedback_(feedback),
        observer_(hub::display_observer(feedback)),
        settings_(std::move(settings)),
        snapshot_(hub::take_snapshot(settings_, address_.repo, address_.revision, {latest_pointer_name},
                                     observer_)) {}

  std::optional<RemoteCheckpoint> find_beyond(int64_t step) const {
    const std::map<std::string, hub::RemoteFile> checkpoints = list_checkpoints(snapshot_.files);
    if (checkpoints.empty() || (!checkpoints.contains("") && step > 0 && reached_step(snapshot_) <= step)) {
      return std::nullopt;
    }
    const std::string folder = chosen_folder();
    RemoteCheckpoint found{
        fmt::format("hf://{}/{}@{}", address_.repo.name, folder.empty() ? "." : folder, snapshot_.commit),
        manifest_of(folder)};
    found.manifest.clear_files();
    if (found.manifest.progress().step() <= step) return std::nullopt;
    return found;
  }

  Path run() {
    const std::string folder = chosen_folder();
    const proto::Manifest manifest = manifest_of(folder);
    Path target = output_.checkpoint(manifest.progress().step());
    if (has_manifest(target, remote_manifest(folder)) && !find_damage(target)) {
      feedback_.notify(printable_line(fmt::format("{} is already in {}", name_of(folder), target.string())));
    } else {
      feedback_.notify(
          printable_line(fmt::format("downloading {} into {}", name_of(folder), target.string())));
      download(folder, manifest);
      // The Hub's digests only show that this is what was uploaded, and not that it is what was written.
      if (const std::optional<std::string> problem = find_damage(staged(folder))) {
        throw InputError("name another checkpoint than {}, which was damaged before its upload: {}",
                         name_of(folder), *problem);
      }
      move_in(folder, manifest.progress().step());
    }
    files_.remove_all(downloads_);
    return target;
  }

 private:
  static std::string path_in_repo(const std::string& folder, std::string_view name) {
    return Path(folder) / name;
  }

  std::string chosen_folder() const {
    if (address_.folder) return *address_.folder;
    return choose_latest(snapshot_, address_.repo.name, [&] { return manifest_of("").progress().step(); });
  }

  std::string name_of(const std::string& folder) const {
    return fmt::format("hf://{}{}{}", address_.repo.name, folder.empty() ? "" : "/", folder);
  }

  const hub::RemoteFile& remote_manifest(const std::string& folder) const {
    const auto found = snapshot_.files.find(path_in_repo(folder, manifest_name));
    if (found == snapshot_.files.end()) {
      throw InputError("{} has no {}; leave out the folder to take the repository's newest checkpoint",
                       in_quotes(name_of(folder)), manifest_name);
    }
    return found->second;
  }

  // Named after the manifest, so that the files of two checkpoints never mix.
  Path work_folder(const std::string& folder) const {
    return downloads_ / to_hex(sha256(folder + "/" + hub::content_id(remote_manifest(folder)))).substr(0, 16);
  }

  Path staged(const std::string& folder) const {
    return folder.empty() ? work_folder(folder) : work_folder(folder) / folder;
  }

  void pull(const std::string& folder, const std::vector<std::string>& names) const {
    hub::PullOptions options{.repo = address_.repo,
                             .revision = snapshot_.commit,
                             .folder = work_folder(folder),
                             .is_into_own_folder = true,
                             .disk_space_advice = "choose another output_dir"};
    for (const std::string& name : names) {
      options.filter.include.push_back(hub::literal_pattern(path_in_repo(folder, name)));
    }
    hub::pull(settings_, options, observer_);
    feedback_.progress.clear();
  }

  proto::Manifest manifest_of(const std::string& folder) const {
    for (const int64_t step : output_.checkpoint_steps()) {
      const Path checkpoint = output_.checkpoint(step);
      if (has_manifest(checkpoint, remote_manifest(folder))) return read_manifest(files_, checkpoint);
    }
    pull(folder, {std::string(manifest_name)});
    return read_manifest(files_, staged(folder));
  }

  void download(const std::string& folder, const proto::Manifest& manifest) const {
    std::vector<std::string> names{std::string(manifest_name)};
    for (const proto::FileRecord& file : manifest.files()) {
      if (holds_tensors(file) && !snapshot_.files.contains(path_in_repo(folder, file.name()))) {
        throw InputError("{} lacks {}; upload that file, or name another checkpoint", name_of(folder),
                         in_quotes(file.name()));
      }
      names.push_back(file.name());
    }
    // What is left of another download takes room that this one may need.
    for (const std::string& name : files_.list(downloads_)) {
      if (downloads_ / name != work_folder(folder)) files_.remove_all(downloads_ / name);
    }
    pull(folder, names);
  }

  // In anything but the small files.
  std::optional<std::string> find_damage(const Path& checkpoint) const {
    const Verification how{.progress = [&](int64_t done_bytes, int64_t total_bytes) {
      feedback_.progress.show({"verifying", static_cast<double>(done_bytes) /
                                                static_cast<double>(std::max<int64_t>(total_bytes, 1))});
    }};
    std::optional<std::string> problem;
    try {
      for (const Damage& damage : open_checkpoint(files_, checkpoint)->verify(how)) {
        if (damage.place != Damage::Place::companion) problem = damage.message;
      }
    } catch (const InputError& error) {
      problem = error.what();
    }
    feedback_.progress.clear();
    return problem;
  }

  void move_in(const std::string& folder, int64_t step) {
    const Path target = output_.checkpoint(step);
    files_.remove_all(staged(folder) / ".cache");
    if (files_.exists(target)) {
      const Path aside = output_.set_aside(std::span(&step, 1));
      feedback_.notify(note("moved {}, which differs from the Hub's, into {}",
                            printable_line(target.string()), printable_line(aside.string())));
    }
    output_.publish_checkpoint(staged(folder), step);
  }

  FileSystem& files_ = local_files();
  Address address_;
  OutputFolder output_;
  Path downloads_;
  Feedback& feedback_;
  hub::Observer observer_;
  hub::HubSettings settings_;
  hub::Snapshot snapshot_;
};

}  // namespace

bool has_manifest(const Path& checkpoint, const hub::RemoteFile& manifest) {
  const Path path = checkpoint / manifest_name;
  if (!local_files().exists(path)) return false;
  hub::ProgressTracker board;
  hub::ProgressTracker::Entry unseen(board, "", 0);
  return hub::has_content(*local_files().open(path, OpenMode::read), manifest, unseen, {});
}

std::optional<RemoteCheckpoint> find_checkpoint_beyond(int64_t step, const std::string& repo,
                                                       const Path& output_dir, Feedback& feedback) {
  return Fetch({.repo = {repo}}, hub::HubSettings::from_environment(), output_dir, feedback)
      .find_beyond(step);
}

std::string address_of_step(const std::string& address, int64_t step) {
  const Address parts = parse_address(address);
  return fmt::format("hf://{}/checkpoint-{}@{}", parts.repo.name, step, parts.revision);
}

Path fetch_checkpoint(const std::string& address, const Path& output_dir, Feedback& feedback) {
  try {
    return Fetch(parse_address(address), hub::for_reading(hub::HubSettings::from_environment()), output_dir,
                 feedback)
        .run();
  } catch (const Error& error) {
    feedback.progress.clear();
    throw Error(error.status(), fmt::format("cannot resume from the Hub: {}", error.what()));
  }
}

}  // namespace zrun
