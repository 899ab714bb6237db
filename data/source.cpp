#include "data/source.h"

#include <glob.h>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

bool has_extension(const Path& file, std::initializer_list<std::string_view> extensions) {
  return std::ranges::find(extensions, to_lower_ascii(file.extension().string())) != extensions.end();
}

bool is_json_file(const Path& file) {
  return has_extension(file, {".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"});
}

bool is_unsupported_file(const Path& file) {
  return has_extension(file, {".arrow", ".csv", ".tsv", ".gz", ".zst", ".xz", ".bz2", ".zip"});
}

}  // namespace

std::string DatasetSource::label() const {
  return path + (subset.empty() ? "" : " " + subset) + (split.text == Split{}.text ? "" : " " + split.text);
}

std::vector<Path> expand_pattern(const std::string& pattern) {
  if (local_files().exists(pattern) && !local_files().exists(Path(pattern) / ".")) return {pattern};
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  if (::glob(pattern.c_str(), GLOB_NOSORT | GLOB_MARK, nullptr, &found) != 0) return {};
  std::vector<std::string> names(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(names, [](const std::string& name) { return name.ends_with('/'); });
  std::ranges::sort(names);
  return {names.begin(), names.end()};
}

std::vector<Path> find_files(const DatasetSource& source) {
  if (!source.files.empty()) return source.files;
  std::vector<Path> files = expand_pattern(source.path);
  if (files.empty()) {
    throw InputError(
        "the dataset {} matches no file; paths are relative to the working folder, and ORG/NAME is looked "
        "for on the Hub only if there is no folder ORG",
        source.path);
  }
  if (source.split.name != Split{}.name || !source.subset.empty()) {
    throw InputError(
        "the dataset {} is given as files, whose only split is 'train' and which take no 'name'; "
        "write 'split: train', or give their folder as 'path'",
        source.label());
  }
  return files;
}

bool has_data_extension(const Path& file) {
  return is_json_file(file) || is_unsupported_file(file) || has_extension(file, {".parquet", ".txt"});
}

FileFormat format_of(const DatasetSource& source, const Path& file) {
  if (!source.format && is_unsupported_file(file)) {
    throw InputError("{}: {} files are not supported; convert it to uncompressed JSON Lines or to Parquet",
                     file.string(), to_lower_ascii(file.extension().string()));
  }
  const bool takes_text = source.type == RowType::completion;
  const bool json = is_json_file(file) || (!takes_text && !has_extension(file, {".txt", ".md"}));
  const FileFormat by_name = json ? FileFormat::json : FileFormat::text;
  const FileFormat format =
      source.format.value_or(has_extension(file, {".parquet"}) ? FileFormat::parquet : by_name);
  if (format == FileFormat::text && !takes_text) {
    throw InputError("{} is plain text; add 'type: completion' to its dataset", file.string());
  }
  return format;
}

}  // namespace zrun
