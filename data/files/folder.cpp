#include "data/files/folder.h"

#include <fmt/ranges.h>

#include <map>
#include <ranges>
#include <set>

#include "core/error.h"
#include "data/files/file_name.h"

namespace zrun {
namespace {

using PathList = std::vector<std::string>;
using FilesBySplit = std::map<std::string, PathList>;

PathList paths_where(const PathList& paths, const std::function<bool(const std::string&)>& holds) {
  PathList found;
  std::ranges::copy_if(paths, std::back_inserter(found), holds);
  return found;
}

FilesBySplit by_shard_name(const std::vector<std::string>& paths) {
  FilesBySplit found;
  for (const std::string& path : paths) {
    if (!matches_path_pattern(path, "data/*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*.*")) {
      continue;
    }
    const std::string name = Path(path).filename();
    found[name.substr(0, name.rfind("-of-") - std::string_view("-00000").size())].push_back(path);
  }
  return found;
}

bool has_word(const std::string& text, std::string_view word) {
  constexpr std::string_view separators = "-._ 0123456789/";
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || separators.find(text[at - 1]) != std::string_view::npos) &&
        (end == text.size() || separators.find(text[end]) != std::string_view::npos)) {
      return true;
    }
  }
  return false;
}

FilesBySplit by_keyword(const std::vector<std::string>& paths, bool in_folders) {
  const FilesBySplit keywords{{"train", {"train", "training"}},
                              {"validation", {"validation", "valid", "dev", "val"}},
                              {"test", {"test", "testing", "eval", "evaluation"}}};
  FilesBySplit found;
  for (const std::string& path : paths) {
    const std::string part = in_folders ? Path(path).parent_path() : Path(path).filename();
    for (const auto& [split, words] : keywords) {
      if (std::ranges::any_of(words, [&](const std::string& word) { return has_word(part, word); })) {
        found[split].push_back(path);
      }
    }
  }
  return found;
}

FilesBySplit by_name(const PathList& paths) {
  FilesBySplit found = by_shard_name(paths);
  if (found.empty()) found = by_keyword(paths, true);
  if (found.empty()) found = by_keyword(paths, false);
  if (found.empty()) found[Split{}.name] = paths;
  return found;
}

bool is_data_file(const std::string& path) {
  return FileName(path).is_data() && !is_skipped_by_wildcards(path);
}

// Among plain texts, these are meant to be trained too, although no rule picks them.
bool is_other_document(const std::string& path) {
  return !is_skipped_by_wildcards(path) &&
         is_among(FileName(path).extension, {"", ".md", ".markdown", ".rst", ".text", ".tex", ".html", ".htm",
                                             ".pdf", ".doc", ".docx", ".rtf", ".epub"});
}

// Whether the file only describes the data, so that leaving it out loses no rows.
bool is_note(const std::string& path, const DatasetSource& source) {
  const FileName name(path);
  const std::string stem = to_lower_ascii(name.stem.filename().string());
  if (name.extension == ".json") {
    return is_among(
        stem, {"metadata", "meta", "manifest", "stats", "statistics", "schema", "croissant", "info", "state",
               "dataset-metadata", "datapackage", "tokenizer", "tokenizer_config"});
  }
  if (name.extension != ".txt" && name.is_data()) return false;
  const bool may_use_text = source.type == RowType::completion || source.format;
  return !may_use_text ||
         is_among(stem.substr(0, stem.find_first_of("-_.")), {"readme", "license", "licence"}) ||
         is_among(stem, {"copying", "notice", "citation", "changelog", "authors", "contributing",
                         "requirements", "makefile", "checksums", "md5sum", "md5sums", "sha256sums"});
}

// Files of one kind are trained together. An earlier kind wins a tie.
int kind_of(const std::string& path) {
  const FileName name(path);
  if (name.extension == ".tsv") return 4;
  switch (name.format().value_or(FileFormat::text)) {
    case FileFormat::parquet: return 0;
    case FileFormat::json: return 1;
    case FileFormat::arrow: return 2;
    case FileFormat::csv: return 3;
    case FileFormat::text: break;
  }
  return name.extension == ".txt" ? 5 : 6;
}

// A path without what differs between two formats of the same rows: the extensions, and folders such as csv/.
std::string without_format(const std::string& path) {
  const Path stem = FileName(path).stem;
  Path rest;
  for (const Path& folder : stem.parent_path()) {
    if (folder != "data" && !FileName("rows." + folder.string()).format()) rest /= folder;
  }
  return rest / stem.filename();
}

std::string without_shard(const std::string& stem) {
  constexpr size_t number_bytes = std::string_view("-00000").size();
  if (!matches_path_pattern(Path(stem).filename(), "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*")) return stem;
  return stem.substr(0, stem.rfind("-of-") - number_bytes);
}

// Those of `paths` whose rows are lost if only `kept` are read. train.csv is taken for a copy of
// train.parquet, or of all data/train-00000-of-00002.parquet.
PathList lost_files(const PathList& paths, const PathList& kept, const DatasetSource& source) {
  const std::set<std::string> kept_paths(kept.begin(), kept.end());
  std::map<std::string, int> kind_by_file;
  std::map<std::string, int> kind_by_shards;
  for (const std::string& path : kept) {
    kind_by_file[without_format(path)] = kind_by_shards[without_shard(without_format(path))] = kind_of(path);
  }
  return paths_where(paths, [&](const std::string& path) {
    const auto has_other_kind = [&](const std::map<std::string, int>& kinds, const std::string& stem) {
      return kinds.contains(stem) && kinds.at(stem) != kind_of(path);
    };
    const std::string stem = without_format(path);
    return !kept_paths.contains(path) && !is_note(path, source) && !has_other_kind(kind_by_file, stem) &&
           !has_other_kind(kind_by_shards, stem) && !has_other_kind(kind_by_file, without_shard(stem));
  });
}

void refuse_lost(const PathList& lost, std::string_view reason, const DatasetSource& source) {
  if (lost.empty()) return;
  throw InputError(
      "the dataset {} has {} that would be left out, {}{}: {}; list the files to train on, by name or by "
      "pattern, in the dataset's data_files",
      source.path, format_count(std::ssize(lost), "data file"), lost.size() > 1 ? "first " : "",
      in_quotes(lost.front()), reason);
}

// Files that only describe the data do not count towards the commonest format. As in `datasets`, one that has
// the data's extension, such as README.txt among text files, is still read.
PathList of_commonest_format(const PathList& paths, const DatasetSource& source) {
  PathList voters = paths_where(paths, [&](const std::string& path) { return !is_note(path, source); });
  if (voters.empty()) voters = paths;
  std::map<int, std::pair<bool, int64_t>> votes;  // First, whether `ds_type` names the kind.
  std::set<std::string> extensions;
  for (const std::string& path : voters) {
    const FileName name(path);
    auto& [is_chosen, files] = votes[kind_of(path)];
    is_chosen = source.format && name.format() == source.format;
    ++files;
    extensions.insert(name.extension);
  }
  const int kind = std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; })->first;
  return paths_where(paths, [&](const std::string& path) {
    return kind_of(path) == kind && extensions.contains(FileName(path).extension);
  });
}

// `gunzip --keep` leaves the same rows twice. The unpacked file sorts first.
PathList without_compressed_copies(const PathList& paths) {
  std::set<std::string> seen;
  return paths_where(paths, [&](const std::string& path) {
    return seen.insert(FileName(path).compression.empty() ? Path(path) : Path(path).replace_extension())
        .second;
  });
}

// A log that has been rotated, such as rows.jsonl.1.
bool is_numbered_data_file(const std::string& path) {
  const std::string extension = Path(path).extension();
  return extension.size() > 1 && extension.find_first_not_of("0123456789", 1) == std::string::npos &&
         is_data_file(Path(path).replace_extension());
}

// Names such as train-00002-of-00003.parquet say how many files there are.
void require_all_shards(const PathList& paths, const DatasetSource& source) {
  std::map<std::pair<std::string, int64_t>, PathList> sets;
  for (const std::string& path : paths) {
    const std::string stem = FileName(path).stem;
    if (!matches_path_pattern(Path(stem).filename(),
                              "*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9]*")) {
      continue;
    }
    sets[{without_shard(stem), std::strtoll(stem.substr(stem.rfind("-of-") + 4, 5).c_str(), nullptr, 10)}]
        .push_back(path);
  }
  for (const auto& [set, files] : sets) {
    if (std::ssize(files) >= set.second) continue;
    throw InputError(
        "the dataset {} has {} of the {} files that the name {} implies; download the others, or list the "
        "files to train on in the dataset's data_files",
        source.path, files.size(), set.second, in_quotes(files.front()));
  }
}

// Their rows are not compared, because that would fetch and read them all.
void report_copies(const PathList& paths, const PathList& chosen, const DatasetSource& source,
                   const Notify& notify) {
  const PathList candidates = paths_where(paths, [&](const std::string& path) {
    return is_data_file(path) && !is_note(path, source) && !std::ranges::binary_search(chosen, path);
  });
  const PathList unrelated = lost_files(candidates, chosen, source);
  const PathList copies = paths_where(candidates, [&](const std::string& path) {
    return !std::ranges::binary_search(unrelated, path) ||
           std::ranges::binary_search(chosen, Path(path).replace_extension().string());
  });
  if (copies.empty()) return;
  notify(
      note("leaving out {} of the dataset {} whose name is that of a file in another format, {}{}; if it "
           "holds other rows, add it as a dataset of its own",
           format_count(std::ssize(copies), "file"), source.path, copies.size() > 1 ? "first " : "",
           in_quotes(copies.front())));
}

}  // namespace

bool is_skipped_by_wildcards(const std::string& path, const std::string& pattern) {
  const auto is_hidden = [](const std::string& name) {
    return ("/" + name).find("/.") != std::string::npos ||
           ("/" + Path(name).parent_path().string()).find("/__") != std::string::npos;
  };
  const std::string name = Path(path).filename();
  return (is_hidden(path) && !is_hidden(pattern)) ||
         (name != Path(pattern).filename() &&
          is_among(name, {"README.md", "config.json", "dataset_info.json", "dataset_infos.json",
                          "dataset_dict.json", "dummy_data.zip"}));
}

void refuse_files_without_split(const DatasetSource& source, const PathList& paths,
                                const PathList& in_splits) {
  refuse_lost(lost_files(paths_where(paths, is_data_file), in_splits, source),
              fmt::format("it belongs to no split, while {} belongs to one", in_quotes(in_splits.front())),
              source);
}

PathList files_named_for(const DatasetSource& source, const PathList& paths, const Notify& notify) {
  refuse_lost(paths_where(paths, is_numbered_data_file), "its name does not end in its format", source);
  const PathList data = without_compressed_copies(paths_where(paths, is_data_file));
  if (data.empty()) {
    throw InputError(
        "the dataset {} holds no file named as JSON, JSON Lines, Parquet, Arrow, CSV or text (.txt); check "
        "its 'path', or list its files in 'data_files'",
        source.path);
  }
  const FilesBySplit splits = by_name(data);
  PathList in_splits;
  for (const PathList& files : splits | std::views::values) {
    in_splits.insert(in_splits.end(), files.begin(), files.end());
  }
  refuse_files_without_split(source, data, in_splits);
  const auto split = splits.find(source.split.name);
  if (split == splits.end()) {
    throw InputError("the dataset {} has no split {}; set 'split' to one of {}, or list its 'data_files'",
                     source.path, in_quotes(source.split.name), fmt::join(std::views::keys(splits), ", "));
  }

  PathList chosen = of_commonest_format(split->second, source);
  PathList lost = lost_files(split->second, chosen, source);
  if (lost.empty() && FileName(chosen.front()).format() == FileFormat::text) {
    lost = lost_files(paths_where(paths, is_other_document), in_splits, source);
  }
  refuse_lost(lost, fmt::format("its format is not that of {}", in_quotes(chosen.front())), source);
  require_all_shards(chosen, source);
  report_copies(paths, chosen, source, notify);
  return chosen;
}

}  // namespace zrun
