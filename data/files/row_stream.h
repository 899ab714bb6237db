#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/text_file.h"
#include "data/source.h"

namespace zrun {

struct RawRow {
  std::string json;    // An object, unless it is invalid.
  std::string origin;  // The row's file, and its line or row number.
};

// The rows of one file, in bounded memory.
class RowStream {
 public:
  virtual ~RowStream() = default;
  virtual std::optional<RawRow> next() = 0;
  virtual double share_read() const = 0;

  // Reads to the end of the file, unless the format stores the count.
  virtual int64_t count_rows() {
    int64_t rows = 0;
    while (next()) ++rows;
    return rows;
  }
};

// Every format gives its rows as standard JSON. A column that `source` does not use may be null. `source`
// must outlive the result.
std::unique_ptr<RowStream> open_rows(const DatasetSource& source, const Path& path);

// A table whose first row names the columns. Every cell is text, apart from a pre-tokenized row's lists.
std::unique_ptr<RowStream> open_csv_rows(const DatasetSource& source, const Path& path);

// One object on each line, or one array of objects.
std::unique_ptr<RowStream> open_json_rows(const Path& path);

}  // namespace zrun
