#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/file_system.h"

namespace zrun {

enum class RowType { tokenized, completion };
enum class FileFormat { json_lines, text };
enum class ExcessLength { drop, truncate, raise };

// One entry of `datasets`.
struct DatasetSource {
  std::string path;  // A file, or a pattern with * ? or [].
  RowType type = RowType::tokenized;
  std::string text_field = "text";
  std::optional<FileFormat> format;  // By default, from each file's name.
};

struct RowLimits {
  int64_t vocabulary = 0;
  int64_t longest_row = 0;
  ExcessLength excess_length = ExcessLength::drop;
};

// At least one, sorted by their bytes so that every host and locale agrees.
std::vector<Path> find_files(const DatasetSource& source);

FileFormat format_of(const DatasetSource& source, const Path& file);

}  // namespace zrun
