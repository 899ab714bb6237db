#pragma once

#include "data/files/arrow_module.h"

namespace zrun {

// The records of a CSV file, one at a time, with their lines.
class CsvRecords {
 public:
  explicit CsvRecords(const Path& path);

  // The next record as `separator` would split it. Nothing at the end of the file.
  std::optional<CsvRecord> peek(char separator);
  // Moves past the record that peek() gave.
  void skip(const CsvRecord& record);
  // Throws an InputError if the quotes of the record that peek() gave are not those of CSV.
  void require_valid(const CsvRecord& record) const;

  std::string_view first_line();  // The next record's first line, cut to a few kilobytes.
  std::string origin() const;     // The next record's file and line.
  const TextFile& file() const { return file_; }

 private:
  // Gives fewer bytes only at the end of the file.
  std::string_view unread(size_t bytes);

  const ArrowModule& arrow_;
  TextFile file_;
  std::string buffer_;
  size_t cursor_ = 0;
  size_t last_record_bytes_ = 0;
  int64_t line_ = 1;
  bool has_ended_ = false;
};

}  // namespace zrun
