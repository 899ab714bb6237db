#include "data/source.h"

#include <glob.h>

#include <array>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

std::vector<std::string> expand(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  if (::glob(pattern.c_str(), GLOB_NOSORT | GLOB_MARK, nullptr, &found) != 0) return {};
  std::vector<std::string> names(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  std::erase_if(names, [](const std::string& name) { return name.ends_with('/'); });
  std::ranges::sort(names);
  return names;
}

}  // namespace

std::vector<Path> find_files(const DatasetSource& source) {
  std::error_code unreachable;
  if (std::filesystem::is_directory(source.path, unreachable)) {
    throw InputError("the dataset {} is a folder; name a file, or a pattern such as {}", source.path,
                     (Path(source.path) / "*.jsonl").string());
  }
  if (local_files().exists(source.path)) return {source.path};
  const std::vector<std::string> names = expand(source.path);
  if (names.empty()) {
    throw InputError(
        "the dataset {} matches no file; it must be on disk, and paths are relative to the working folder",
        source.path);
  }
  return {names.begin(), names.end()};
}

FileFormat format_of(const DatasetSource& source, const Path& file) {
  const std::string extension = to_lower_ascii(file.extension().string());
  const auto is_among = [&](std::initializer_list<std::string_view> extensions) {
    return std::ranges::find(extensions, extension) != extensions.end();
  };
  if (!source.format &&
      is_among({".parquet", ".arrow", ".csv", ".tsv", ".gz", ".zst", ".xz", ".bz2", ".zip"})) {
    throw InputError("{}: {} files are not supported; convert it to uncompressed JSON Lines or plain text",
                     file.string(), extension);
  }
  const bool json = is_among({".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"}) ||
                    (source.type == RowType::tokenized && !is_among({".txt", ".md"}));
  const FileFormat format = source.format.value_or(json ? FileFormat::json_lines : FileFormat::text);
  if (format == FileFormat::text && source.type == RowType::tokenized) {
    throw InputError("{} is plain text; add 'type: completion' to its dataset", file.string());
  }
  return format;
}

}  // namespace zrun
