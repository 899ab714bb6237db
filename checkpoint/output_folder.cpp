#include "checkpoint/output_folder.h"

#include <random>

#include "checkpoint/listed_file.h"
#include "core/file_names.h"
#include "core/file_operations.h"

namespace zrun {
namespace {

constexpr std::string_view checkpoint_prefix = "checkpoint-";

constexpr std::string_view staging_prefix = ".zrun-incomplete";
constexpr std::string_view doomed_prefix = ".zrun-removing";

// Whether a file is unchanged since the save. Hashing all weights would make pruning as slow as saving, so a
// large file counts as unchanged if it is no newer than the manifest, which is written last.
bool is_as_written(FileSystem& files, const Path& checkpoint, const proto::FileRecord& record) {
  const ListedFile file(files, checkpoint, record);
  if (file.problem()) return false;
  const auto changed_at = [&](std::string_view name) {
    std::error_code unreadable;
    return std::filesystem::last_write_time(checkpoint / name, unreadable);
  };
  if (record.name().ends_with(".safetensors") && changed_at(record.name()) <= changed_at(manifest_name)) {
    return true;
  }
  std::vector<std::byte> bytes;
  return std::ranges::none_of(
      record.extents(), [&](const proto::Extent& extent) { return file.read(extent, bytes).has_value(); });
}

void remove_own_files(FileSystem& files, const Path& checkpoint) {
  try {
    const proto::Manifest manifest = read_manifest(files, checkpoint);
    for (const proto::FileRecord& record : manifest.files()) {
      if (is_as_written(files, checkpoint, record)) files.remove_all(checkpoint / record.name());
    }
  } catch (const InputError&) {
    return;  // Without a manifest, zrun's files cannot be told from the user's.
  }
  files.remove_all(checkpoint / rolling_mark_name);
  files.sync_folder(checkpoint);
  files.remove_all(checkpoint / manifest_name);
}

}  // namespace

std::optional<int64_t> step_in_name(std::string_view folder) {
  if (!folder.starts_with(checkpoint_prefix)) return std::nullopt;
  const std::optional<int64_t> step = parse_number<int64_t>(folder.substr(checkpoint_prefix.size()));
  return step >= 0 ? step : std::nullopt;
}

bool OutputFolder::try_to_claim(const Notify& notify) {
  files_.make_folders(folder_);
  if (claim_) return claim_->renew();
  claim_ = FolderClaim::try_for(folder_, {.notify = notify});
  return claim_ != nullptr;
}

void OutputFolder::claim(const Notify& notify) {
  if (try_to_claim(notify)) return;
  throw InputError("another job is writing to output_dir {}; wait for it, or choose another",
                   folder_.string());
}

void OutputFolder::change_to(Path folder) {
  claim_.reset();
  folder_ = std::move(folder);
}

void OutputFolder::require_claim() const {
  if (!claim_ || claim_->is_held()) return;
  throw SystemError("{} has been moved or deleted, or another job has taken it", folder_.string());
}

Path OutputFolder::checkpoint(int64_t step) const {
  return folder_ / fmt::format("{}{}", checkpoint_prefix, step);
}

std::vector<int64_t> OutputFolder::checkpoint_steps() const {
  std::vector<int64_t> steps;
  for (const std::string& name : files_.list(folder_)) {
    const std::optional<int64_t> step = step_in_name(name);
    if (step && checkpoint(*step).filename() == name) steps.push_back(*step);  // Not "checkpoint-007".
  }
  std::ranges::sort(steps);
  return steps;
}

std::vector<int64_t> OutputFolder::own_checkpoint_steps() const {
  std::vector<int64_t> steps = checkpoint_steps();
  std::erase_if(steps, [&](int64_t step) { return !files_.exists(checkpoint(step) / manifest_name); });
  return steps;
}

bool OutputFolder::is_rolling(int64_t step) const {
  return files_.exists(checkpoint(step) / rolling_mark_name);
}

void OutputFolder::recover() {
  move_model_in();
  for (const std::string& name : files_.list(folder_)) {
    if (name.starts_with(doomed_prefix)) empty_doomed(name);
  }
  discard_staging();
}

Path OutputFolder::staging(std::string_view name) const {
  return folder_ / fmt::format("{}-{}", staging_prefix, name);
}

std::string OutputFolder::begin_staging(int64_t step) {
  discard_staging();
  std::string name = fmt::format("{}-{:08x}{:08x}", step, std::random_device()(), std::random_device()());
  files_.make_folders(staging(name));
  return name;
}

void OutputFolder::discard_staging() {
  require_claim();
  for (const std::string& name : files_.list(folder_)) {
    if (name.starts_with(staging_prefix)) files_.remove_all(folder_ / name);
  }
}

void OutputFolder::publish_checkpoint(const Path& staged, int64_t step) {
  require_claim();
  publish_folder(files_, staged, checkpoint(step));
}

Path OutputFolder::unused_subfolder() const {
  for (int number = 1;; ++number) {
    Path subfolder = folder_ / fmt::format("superseded-{}", number);
    if (!files_.exists(subfolder)) return subfolder;
  }
}

Path OutputFolder::set_aside(const std::vector<std::string>& names) {
  require_claim();
  Path subfolder = unused_subfolder();
  files_.make_folders(subfolder);
  move_entries(files_, folder_, subfolder, names);
  files_.sync_folder(folder_);
  return subfolder;
}

Path OutputFolder::set_aside(std::span<const int64_t> steps) {
  std::vector<std::string> names;
  for (const int64_t step : steps) names.push_back(checkpoint(step).filename());
  return set_aside(names);
}

void OutputFolder::make_way_for(const std::string& name, std::string_view start) {
  if (!files_.exists(folder_ / name)) return;
  const std::string found = read_head(*files_.open(folder_ / name, OpenMode::read), std::ssize(start));
  if (found != start) set_aside({name});
}

void OutputFolder::remove_set_aside(const Path& subfolder) {
  const OutputFolder aside(files_, subfolder);
  for (const int64_t step : aside.own_checkpoint_steps()) remove_checkpoint(aside.checkpoint(step));
  if (files_.list(subfolder).empty()) files_.remove_all(subfolder);
}

// Renamed first, so that neither a kill nor a power loss leaves half a checkpoint under its name.
std::optional<Path> OutputFolder::remove_checkpoint(const Path& checkpoint_folder) {
  require_claim();
  const std::string doomed = fmt::format("{}-{}", doomed_prefix, checkpoint_folder.filename().string());
  if (files_.exists(folder_ / doomed)) empty_doomed(doomed);
  files_.rename(checkpoint_folder, folder_ / doomed);
  files_.sync_folder(checkpoint_folder.parent_path());
  return empty_doomed(doomed);
}

std::optional<Path> OutputFolder::empty_doomed(const std::string& name) {
  const Path doomed = folder_ / name;
  std::error_code unreadable;
  // A symbolic link's target lies outside output_dir, so only the link is removed.
  if (!std::filesystem::is_symlink(doomed, unreadable)) {
    remove_own_files(files_, doomed);
    if (!files_.list(doomed).empty()) {
      const std::string origin = name.substr(std::min(doomed_prefix.size() + 1, name.size()));
      Path kept = folder_ / "kept" / origin;
      files_.make_folders(folder_ / "kept");
      for (int number = 2; files_.exists(kept); ++number) {
        kept = folder_ / "kept" / fmt::format("{}-{}", origin, number);
      }
      files_.rename(doomed, kept);
      return kept;
    }
  }
  files_.remove_all(doomed);
  return std::nullopt;
}

}  // namespace zrun
