#include "data/files/folder.h"

#include <fmt/ranges.h>

#include <set>

#include "core/json.h"

namespace zrun {
namespace {

constexpr int64_t max_record_bytes = 16 * mebi;
constexpr const char* state_name = "state.json";
constexpr const char* splits_name = "dataset_dict.json";

bool is_saved_dataset(const DatasetFolder& folder, const Path& part) {
  return folder.has(part / state_name) && folder.has(part / "dataset_info.json");
}

Json read_state(const DatasetFolder& folder, const Path& part) {
  return read_json_object(folder.fetch(part / state_name), max_record_bytes);
}

// Other Arrow files beside them are caches of the library's map(), or are left from an earlier save.
std::vector<std::string> saved_files(const DatasetSource& source, const DatasetFolder& folder,
                                     const Path& part) {
  const auto require = [&](const std::string& path) {
    if (folder.has(path)) return path;
    throw InputError(
        "the dataset {} lacks {}, which save_to_disk wrote; copy or save the whole dataset again",
        source.path, in_quotes(path));
  };
  const std::string origin = Path(source.path) / require(part / state_name);
  const Json json = read_state(folder, part);
  const JsonFields state(json, origin);
  if (!state.optional("_indices_data_files").empty()) {
    throw InputError(
        "{}: an early release of `datasets` kept this selection of rows in a separate file; call "
        "flatten_indices() before save_to_disk",
        origin);
  }
  std::vector<std::string> files;
  for (const Json& entry : state.array("_data_files")) {
    files.push_back(require(part / JsonFields(entry, origin).text("filename")));
  }
  if (files.empty()) {
    throw InputError("{}: the saved dataset has no rows; check the dataset's 'path'", origin);
  }
  return files;
}

// The folder of the split, inside that of a DatasetDict or of a Dataset.
Path saved_split(const DatasetSource& source, const DatasetFolder& folder) {
  const bool has_splits = folder.has(splits_name);
  std::set<std::string> names;
  if (has_splits) {
    const Path file = folder.fetch(splits_name);
    const Json json = read_json_object(file, max_record_bytes);
    const JsonFields fields(json, file);
    for (const Json& name : fields.array("splits")) {
      if (!name.is_string()) fields.reject("splits", "a list of names");
      names.insert(name.get<std::string>());
    }
  } else {
    names.insert(Split{}.name);
    if (const Json own = read_state(folder, "").value("_split", Json()); own.is_string()) {
      names.insert(own.get<std::string>());
    }
  }
  if (names.contains(source.split.name)) return has_splits ? source.split.name : "";
  throw InputError("the dataset {} has no split {}; set 'split' to one of {}", source.path,
                   in_quotes(source.split.name), fmt::join(names, ", "));
}

}  // namespace

std::vector<std::string> files_of_split(const DatasetSource& source, const DatasetFolder& folder) {
  const auto is_saved = [&](const Path& path) {
    return (path.extension() == ".arrow" || path.filename() == state_name) &&
           is_saved_dataset(folder, path.parent_path());
  };
  if (folder.has(splits_name) || is_saved_dataset(folder, "")) {
    std::vector<std::string> files = saved_files(source, folder, saved_split(source, folder));
    std::vector<std::string> saved = files;
    std::ranges::copy_if(folder.paths, std::back_inserter(saved), is_saved);
    refuse_files_without_split(source, folder.paths, saved);
    return files;
  }
  std::vector<std::string> files;
  std::set<Path> saved_parts;
  for (const std::string& path : files_named_for(source, folder.paths, folder.notify)) {
    if (!is_saved(path)) {
      files.push_back(path);
    } else if (const Path part = Path(path).parent_path(); saved_parts.insert(part).second) {
      std::ranges::copy(saved_files(source, folder, part), std::back_inserter(files));
    }
  }
  return files;
}

}  // namespace zrun
