#include "runtime/train/setup/dataset_origin.h"

#include <fmt/ranges.h>

#include <set>

#include "core/file_operations.h"
#include "core/text_file.h"
#include "data/files/file_name.h"
#include "data/files/folder.h"
#include "hub_upload/repo_cache.h"
#include "hub_upload/transfer_display.h"
#include "runtime/config/config_value.h"

namespace zrun {
namespace {

using Paths = std::vector<std::string>;

constexpr const char* dataset_card_name = "README.md";

// The `configs` at the top of a dataset's card, if it has any.
YAML::Node read_subsets(const Path& card) {
  if (!local_files().exists(card)) return {};
  const std::string text = read_text_file(card, 16 * mebi);
  const size_t end = text.find("\n---", 3);
  if (!text.starts_with("---") || end == std::string::npos) return {};
  const YAML::Node top = YAML::Load(text.substr(0, end));
  return top.IsMap() && top["configs"] ? top["configs"] : YAML::Node();
}

YAML::Node choose_subset(const YAML::Node& subsets, const DatasetSource& source) {
  Paths names;
  for (const YAML::Node& subset : subsets) {
    const std::string& name = names.emplace_back(subset["config_name"].as<std::string>());
    const bool is_default = subsets.size() == 1 || name == "default" || subset["default"].as<bool>(false);
    if (source.subset.empty() ? is_default : name == source.subset) return subset;
  }
  if (names.empty() && (source.subset.empty() || source.subset == "default")) {
    return YAML::Node(YAML::NodeType::Map);
  }
  throw InputError("the dataset {} has {}; set its 'name' to one of these: {}", source.path,
                   source.subset.empty() ? "several subsets" : "no subset " + in_quotes(source.subset),
                   names.empty() ? "default" : fmt::to_string(fmt::join(names, ", ")));
}

// They are a pattern, a list of patterns, or a list of splits with their patterns.
Paths patterns_of_split(const YAML::Node& data_files, const DatasetSource& source) {
  Paths splits{Split{}.name};
  if (data_files.IsSequence() && data_files[0].IsMap()) {
    splits.clear();
    for (const YAML::Node& entry : data_files) {
      if (splits.emplace_back(entry["split"].as<std::string>()) == source.split.name) {
        return ConfigValue("path", entry["path"]).texts();
      }
    }
  } else if (source.split.name == splits.front()) {
    return ConfigValue("data_files", data_files).texts();
  }
  throw InputError("the dataset {} has no split {}; set 'split' to one of {}", source.path,
                   in_quotes(source.split.name), fmt::join(splits, ", "));
}

Paths matching(const Paths& paths, const Paths& patterns, const Path& under, const DatasetSource& source) {
  Paths chosen;
  std::set<std::string> seen;
  for (const std::string& pattern : patterns) {
    const std::string whole = (under / pattern).lexically_normal();
    Paths found = paths_matching(paths, whole);
    std::erase_if(found, [&](const std::string& path) { return is_skipped_by_wildcards(path, whole); });
    if (found.empty()) {
      throw InputError("the dataset {} has no file {}; check its data_files", source.path, in_quotes(whole));
    }
    std::ranges::copy_if(found, std::back_inserter(chosen),
                         [&](const std::string& path) { return seen.insert(path).second; });
  }
  return chosen;
}

// The rules for names apply from a subset's data_dir on.
Paths files_of_split_under(const Path& under, const DatasetFolder& folder, const DatasetSource& source) {
  const std::string prefix = (under / "").lexically_normal();
  if (prefix.empty() || prefix == ".") return files_of_split(source, folder);
  DatasetFolder part{.fetch = [&](const std::string& path) { return folder.fetch(prefix + path); },
                     .notify = folder.notify};
  for (const std::string& path : folder.paths) {
    if (path.starts_with(prefix)) part.paths.push_back(path.substr(prefix.size()));
  }
  DatasetSource inner = source;
  inner.path = Path(source.path) / under;
  Paths chosen = files_of_split(inner, part);
  for (std::string& path : chosen) path.insert(0, prefix);
  return chosen;
}

// In the order of the `datasets` library: the config's data_files, the card's, and then the files' names.
Paths choose_data_files(const DatasetFolder& folder, const Path& card, const DatasetSource& source) {
  if (!source.data_files.empty()) return matching(folder.paths, source.data_files, "", source);
  try {
    const YAML::Node subset = choose_subset(read_subsets(card), source);
    const Path under = subset["data_dir"].as<std::string>("");
    if (!subset["data_files"]) return files_of_split_under(under, folder, source);
    return matching(folder.paths, patterns_of_split(subset["data_files"], source), under, source);
  } catch (const YAML::Exception& error) {
    throw InputError("{}: cannot read its configs: {}; list the dataset's data_files in your config",
                     card.string(), error.msg);
  }
}

// A link whose file is missing is listed too, so that it is reported rather than left out.
DatasetFolder list_local_folder(const Path& folder, const Notify& notify) {
  namespace fs = std::filesystem;
  Paths paths = files_under(folder);
  std::error_code unreadable;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                              unreadable);
       entry != fs::recursive_directory_iterator(); entry.increment(unreadable)) {
    if (entry->is_symlink(unreadable) && !fs::exists(entry->path(), unreadable)) {
      paths.push_back(entry->path().lexically_relative(folder));
    }
  }
  std::ranges::sort(paths);
  return {paths, [folder](const std::string& path) { return folder / path; }, notify};
}

// A file that is missing must not be taken for a repository.
bool is_on_the_hub(const std::string& path) {
  return hub::is_repo_name(path) && !FileName(path).is_data() && !local_files().exists(*Path(path).begin());
}

hub::CachedRepo find_on_hub(const DatasetSource& source, DatasetCommits& commits, Feedback& feedback) {
  const hub::HubSettings settings = hub::HubSettings::from_environment();
  std::string& commit = commits[source.path + "@" + source.revision];
  try {
    if (commit.empty()) {
      commit = hub::CachedRepo::resolve(settings, {source.path, "dataset"}, source.revision,
                                        hub::display_observer(feedback))
                   .serialize();
    }
  } catch (const Error& error) {
    feedback.progress.clear();
    throw Error(error.status(),
                fmt::format("the dataset {} is not on disk, so it was looked for on the Hub: {}",
                            in_quotes(source.path), error.what()));
  }
  return hub::CachedRepo::parse(settings, commit);
}

Paths choose_files_of(const hub::CachedRepo& repo, const DatasetSource& source, Feedback& feedback) {
  const auto fetch = [&](const std::string& path) {
    repo.require_if_in_repo(path);
    repo.fetch({path}, hub::display_observer(feedback));
    return repo.folder() / path;
  };
  try {
    return choose_data_files({repo.paths(), fetch, feedback.notify}, repo.folder() / dataset_card_name,
                             source);
  } catch (const InputError& error) {
    if (!repo.may_be_partial()) {
      if (source.data_files.empty()) repo.require_if_in_repo(dataset_card_name);
      throw;
    }
    throw InputError("{}. Without the Hub, only the cached copy in {} was searched", error.what(),
                     repo.folder().string());
  }
}

// Sets the dataset's files without fetching them, and returns their paths in the repository.
Paths choose_from_hub(const hub::CachedRepo& repo, DatasetSource& source, Feedback& feedback) {
  repo.fetch({dataset_card_name}, hub::display_observer(feedback));
  Paths chosen = choose_files_of(repo, source, feedback);
  for (const std::string& path : chosen) {
    repo.require_if_in_repo(path,
                            "; to train on the cached files alone, give that folder as the dataset's path");
    // A format that zrun does not read is refused before it is fetched.
    declared_format(source, source.files.emplace_back(repo.folder() / path));
  }
  return chosen;
}

DatasetFiles list_on_hub(DatasetSource& source, DatasetCommits& commits, Feedback& feedback) {
  const hub::CachedRepo repo = find_on_hub(source, commits, feedback);
  const Paths chosen = choose_from_hub(repo, source, feedback);
  feedback.progress.clear();
  DatasetFiles files{.paths = source.files};
  for (const std::string& path : chosen) files.sizes.push_back(repo.size_of(path));
  files.fetch = [repo, chosen, &feedback](Range wanted, const Path& folder) {
    const hub::CachedRepo own = repo.in_cache_folder(folder);
    std::vector<Path> places;
    Paths missing;
    for (const std::string& path : std::span(chosen).subspan(wanted.begin, wanted.size())) {
      const bool is_cached = local_files().exists(repo.folder() / path);
      places.push_back((is_cached ? repo : own).folder() / path);
      if (!is_cached) missing.push_back(path);
    }
    own.fetch(missing, hub::display_observer(feedback));
    feedback.progress.clear();
    return places;
  };
  return files;
}

// With `path: json` or the like, data_files are paths on disk.
void choose_from_patterns(DatasetSource& source, const Notify& notify) {
  // A single file has no splits, but configs often name one for it, such as 'test' in test_datasets.
  if (source.data_files.empty() && source.subset.empty() && source.split.name != Split{}.name &&
      local_files().exists(source.path)) {
    notify(note("{} is a single file, so all of it counts as the split {}", source.path,
                in_quotes(source.split.name)));
    source.files = {source.path};
    return;
  }
  std::vector<Path> files;
  for (const std::string& pattern : source.data_files) {
    std::ranges::copy(find_files({.path = pattern, .split = source.split}), std::back_inserter(files));
  }
  source.files = files;
}

}  // namespace

std::vector<DatasetSource> locate_datasets(std::vector<DatasetSource> sources, DatasetCommits& commits,
                                           Feedback& feedback) {
  for (DatasetSource& source : sources) {
    if (!source.files.empty()) continue;
    const Path folder = source.path;
    if (local_files().exists(folder / ".")) {
      for (const std::string& path : choose_data_files(list_local_folder(folder, feedback.notify),
                                                       folder / dataset_card_name, source)) {
        source.files.push_back(folder / path);
      }
    } else if (is_on_the_hub(source.path)) {
      const hub::CachedRepo repo = find_on_hub(source, commits, feedback);
      repo.fetch(choose_from_hub(repo, source, feedback), hub::display_observer(feedback));
      feedback.progress.clear();
    } else {
      choose_from_patterns(source, feedback.notify);
    }
  }
  return sources;
}

DatasetFiles list_dataset_files(DatasetSource source, DatasetCommits& commits, Feedback& feedback) {
  if (is_on_the_hub(source.path)) return list_on_hub(source, commits, feedback);
  DatasetFiles files{.paths = find_files(locate_datasets({source}, commits, feedback).front())};
  for (const Path& path : files.paths) {
    format_of(source, path);  // A file that cannot be used is refused now, and not hours into the run.
    files.sizes.push_back(local_files().open(path, OpenMode::read)->size());
  }
  files.fetch = [paths = files.paths](Range wanted, const Path& /*folder*/) {
    return std::vector<Path>(paths.begin() + wanted.begin, paths.begin() + wanted.end);
  };
  return files;
}

}  // namespace zrun
