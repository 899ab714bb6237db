#include "data/source.h"

#include <glob.h>

#include "core/error.h"
#include "data/files/contents.h"
#include "data/files/file_name.h"

namespace zrun {

std::string DatasetSource::label() const {
  return path + (subset.empty() ? "" : " " + subset) + (split.text == Split{}.text ? "" : " " + split.text) +
         (shard.count > 1 ? fmt::format(" (shard {} of {})", shard.index, shard.count) : "");
}

std::string DatasetSource::describe_rows() const {
  return fmt::format("{:?} {:?} {:?} {} {} {} {}", text_field, prompt_field, completion_field,
                     prompt.describe(), shard.count, shard.index, shard.count > 1 ? shard.seed : 0);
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

FileFormat format_of(const DatasetSource& source, const Path& file) {
  const FileFormat format = declared_format(source, file);
  refuse_broken_link(file);
  if (format != FileFormat::text) return format;
  require_contents(source, file, format);
  if (source.type != RowType::completion) {
    throw InputError("{} is read as plain text, which has no rows; give its dataset 'type: completion'",
                     file.string());
  }
  return format;
}

}  // namespace zrun
