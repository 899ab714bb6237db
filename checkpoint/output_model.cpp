// The methods of OutputFolder that replace the model at the top level of the folder.

#include <set>

#include "checkpoint/model_weights.h"
#include "checkpoint/output_folder.h"
#include "core/file_names.h"
#include "core/file_operations.h"

namespace zrun {
namespace {

constexpr int model_record_version = 1;
constexpr std::string_view model_written_name = ".zrun-model-written";
constexpr std::string_view model_moving_name = ".zrun-model-moving";
constexpr std::string_view outdated_mark_name = ".zrun-training";
// A file in the staged model that lists the earlier files to delete and the subfolder for the others, so that
// recovery after a crash makes the same choices.
constexpr std::string_view replacement_name = ".zrun-replacing";

// Returns nullopt if the note is missing, damaged or from a later release. The files that it lists are then
// kept.
template <class Read>
auto read_note(FileSystem& files, const Path& path, const Read& read)
    -> std::optional<decltype(read(Json()))> {
  try {
    const Json note = parse_json(read_file(files, path, 16 * mebi), path.string());
    if (note.at("format_version") == model_record_version) return read(note);
  } catch (const InputError&) {
    return std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
  return std::nullopt;
}

void write_note(FileSystem& files, const Path& path, Json note) {
  note["format_version"] = model_record_version;
  write_file(files, path, note.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace

std::vector<std::string> OutputFolder::model_files() const {
  std::vector<std::string> names = files_.list(folder_);
  std::erase_if(names, std::not_fn(is_model_file));
  return names;
}

std::optional<ModelRecord> OutputFolder::model_record() const {
  return read_note(files_, folder_ / model_record_name, [](const Json& note) {
    return ModelRecord{note.at("run_id"), note.at("step"), note.at("files")};
  });
}

bool OutputFolder::is_model_ahead() const {
  return is_model_outdated() && files_.open(folder_ / outdated_mark_name, OpenMode::read)->size() > 0;
}

void OutputFolder::mark_model_outdated(bool is_ahead) {
  require_claim();
  if (is_model_ahead()) return;
  write_file(files_, folder_ / outdated_mark_name, is_ahead ? "ahead\n" : "");
  files_.sync_folder(folder_);
}

bool OutputFolder::is_model_outdated() const { return files_.exists(folder_ / outdated_mark_name); }

// The configs come first: without one the folder does not load, so old and new weights never mix.
std::vector<std::string> OutputFolder::files_in_the_way(const Path& staged,
                                                        const std::optional<ModelRecord>& earlier) const {
  const std::vector<std::string> arriving = files_.list(staged);
  std::vector<std::string> names = files_.list(folder_);
  std::erase_if(names, [&](const std::string& name) {
    const bool overrules_tokenizer =
        name == named_templates_folder_name || name == processor_template_name || name == tekken_name;
    return !is_model_file(name) && !is_pickled_weights_file(name) && !overrules_tokenizer &&
           !std::ranges::binary_search(arriving, name) && !(earlier && earlier->stamps.contains(name));
  });
  std::ranges::stable_partition(names, is_config_file);
  return names;
}

std::optional<Path> OutputFolder::publish_model(const Path& staged, ModelRecord record,
                                                EarlierModel earlier) {
  require_claim();
  for (const std::string_view note : {model_record_name, replacement_name}) files_.remove_all(staged / note);
  for (const std::string& name : files_.list(staged)) record.stamps[name] = file_stamp(staged / name);
  write_note(files_, staged / model_record_name,
             {{"run_id", record.run_id}, {"step", record.step}, {"files", record.stamps}});

  std::set<std::string> deleted;
  if (const std::optional<ModelRecord> old = model_record(); old && earlier == EarlierModel::replaced) {
    deleted.emplace(model_record_name);
    for (const auto& [name, stamp] : old->stamps) {
      if (file_stamp(folder_ / name) == stamp) deleted.insert(name);
    }
  }
  write_note(files_, staged / replacement_name,
             {{"deleted", deleted}, {"set_aside_in", unused_subfolder().filename().string()}});
  files_.sync_folder(staged);
  files_.rename(staged, folder_ / model_written_name);
  return move_model_in();
}

std::optional<Path> OutputFolder::clear_the_way(const Path& staged) {
  using Replacement = std::pair<std::set<std::string>, Path>;
  const auto [deleted, subfolder] = read_note(files_, staged / replacement_name, [&](const Json& note) {
                                      const Path name = note.at("set_aside_in").get<std::string>();
                                      return Replacement{note.at("deleted"), folder_ / name.filename()};
                                    }).value_or(Replacement{{}, unused_subfolder()});
  std::vector<std::string> names = files_in_the_way(staged, model_record());
  // The record goes last, so that a recovery still finds all that it lists.
  std::ranges::stable_partition(names, [](const std::string& name) { return name != model_record_name; });
  for (const std::string& name : names) {
    if (deleted.contains(name)) {
      files_.remove_all(folder_ / name);
    } else {
      files_.make_folders(subfolder);
      files_.rename(folder_ / name, subfolder / name);
    }
  }
  if (!files_.exists(subfolder)) return std::nullopt;
  files_.sync_folder(subfolder);
  return subfolder;
}

// A model is several files, so it cannot be renamed atomically. Each step here can be repeated after a crash,
// and the config moves last because the folder does not load without it.
std::optional<Path> OutputFolder::move_model_in() {
  require_claim();
  const Path written = folder_ / model_written_name;
  const Path moving = folder_ / model_moving_name;
  std::optional<Path> set_aside_in;
  if (files_.exists(written)) {
    files_.sync_folder(folder_);
    set_aside_in = clear_the_way(written);
    files_.rename(written, moving);
  }
  if (!files_.exists(moving)) return set_aside_in;
  std::vector<std::string> names = files_.list(moving);
  std::erase(names, replacement_name);
  const auto configs = std::ranges::stable_partition(names, std::not_fn(is_config_file));
  move_entries(files_, moving, folder_, {names.begin(), configs.begin()});
  files_.remove_all(folder_ / outdated_mark_name);
  files_.sync_folder(folder_);
  move_entries(files_, moving, folder_, configs);
  files_.remove_all(moving);
  return set_aside_in;
}

}  // namespace zrun
