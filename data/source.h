#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/file_system.h"
#include "data/chat/options.h"
#include "data/prompt_format.h"
#include "data/split.h"

namespace zrun {

// The longest row, and the longest stretch of plain text without a break between words.
constexpr int64_t max_text_bytes = 64 * mebi;

enum class RowType { tokenized, completion, chat, alpaca, prompt_completion, segments };
enum class FileFormat { json, text, parquet, arrow, csv };
enum class ExcessLength { drop, truncate, raise };

// The keys shards and shards_idx: the rows are dealt at random into `count` equal parts, and one is kept.
struct RandomShard {
  int64_t count = 1;
  int64_t index = 0;
  uint64_t seed = 0;
};

// One entry of `datasets`, or one term of it if its split is a sum.
struct DatasetSource {
  std::string path;  // A file, a pattern with * ? or [], a folder, or a repository on the Hub.
  RowType type = RowType::tokenized;
  std::string text_field = "text";
  std::string prompt_field = "prompt";
  std::string completion_field = "completion";
  PromptFormat prompt = alpaca_format();  // For RowType::alpaca.
  RandomShard shard;
  std::optional<FileFormat> format;  // By default, from each file's name.
  Split split;
  std::string subset;  // Empty for the default subset.
  std::string revision = "main";
  std::vector<std::string> data_files;
  bool train_on_inputs = false;
  std::set<std::string> allow_dropped;  // Roles, fields and types of content that may be lost, and "rows".
  bool drops_long_rows = false;         // The config asks to drop long rows, however many there are.
  ChatOptions chat;
  std::vector<Path> files;  // Set once the files of a folder or repository have been chosen.

  std::string label() const;  // For messages.
  // The column names, the prompt format and the shard as text, for the token cache's stamp.
  std::string describe_rows() const;
};

struct RowLimits {
  int64_t vocabulary = 0;
  int64_t longest_row = 0;
  ExcessLength excess_length = ExcessLength::drop;
};

// The files that a pattern matches, sorted by their bytes so that every host and locale agrees.
std::vector<Path> expand_pattern(const std::string& pattern);

// Returns the dataset's files. Throws an InputError if there are none.
std::vector<Path> find_files(const DatasetSource& source);

// Returns the format from `ds_type`, or else from the file's name. Throws an InputError if the dataset cannot
// use the file, or if a supposed text file starts like another format.
FileFormat format_of(const DatasetSource& source, const Path& file);

}  // namespace zrun
