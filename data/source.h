#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/file_system.h"
#include "data/chat/options.h"
#include "data/split.h"

namespace zrun {

enum class RowType { tokenized, completion, chat, alpaca };
enum class FileFormat { json, text, parquet, arrow, csv };
enum class ExcessLength { drop, truncate, raise };

// One entry of `datasets`, or one term of it if its split is a sum.
struct DatasetSource {
  std::string path;  // A file, a pattern with * ? or [], a folder, or a repository on the Hub.
  RowType type = RowType::tokenized;
  std::string text_field = "text";
  std::optional<FileFormat> format;  // By default, from each file's name.
  Split split;
  std::string subset;  // Empty for the default one.
  std::string revision = "main";
  std::vector<std::string> data_files;
  bool train_on_inputs = false;
  std::set<std::string> allow_dropped;  // Roles, fields and types of content that may be lost, and "rows".
  bool drops_long_rows = false;         // Whether the config chose that, however many there are.
  ChatOptions chat;
  std::vector<Path> files;  // Once they have been chosen from a folder or a repository.

  std::string label() const;  // For messages.
};

struct RowLimits {
  int64_t vocabulary = 0;
  int64_t longest_row = 0;
  ExcessLength excess_length = ExcessLength::drop;
};

// The files that a pattern matches, sorted by their bytes so that every host and locale agrees.
std::vector<Path> expand_pattern(const std::string& pattern);

// At least one.
std::vector<Path> find_files(const DatasetSource& source);

// By `ds_type` or else by the file's name. Throws an InputError for a file that the dataset cannot use, and
// for plain text whose first bytes show that it is something else.
FileFormat format_of(const DatasetSource& source, const Path& file);

}  // namespace zrun
