#pragma once

#include <functional>

#include "data/files/row_stream.h"

namespace zrun {

enum class Codec { gzip, zstd, bzip2, lz4 };

// Whether a column is used. It is only called while the file is being opened.
using ColumnFilter = std::function<bool(std::string_view)>;

constexpr int32_t max_csv_columns = 65'536;

struct CsvRecord {
  struct Cell {
    std::string text;
    bool is_quoted = false;
  };

  std::vector<Cell> cells;  // None if there are more than max_csv_columns.
  size_t bytes = 0;         // With the line end.
};

// zrun's interface to Apache Arrow. Arrow loads some forty libraries, so it lives in a module that is loaded
// only when a file needs it. A file that cannot be read causes an InputError.
class ArrowModule {
 public:
  virtual ~ArrowModule() = default;
  // Parquet, or Arrow's stream format or file format.
  virtual std::unique_ptr<RowStream> open_columnar(const Path& path, FileFormat format,
                                                   const ColumnFilter& is_used) const = 0;
  virtual std::unique_ptr<ByteStream> decompress(const Path& path, Codec codec) const = 0;
  // The first record of non-empty `text`. It may be cut off if it takes all of `text`.
  virtual CsvRecord parse_csv_record(std::string_view text, char separator) const = 0;
};

// Loads the module. A build without Arrow throws an InputError that names `file` and its `kind` instead.
const ArrowModule& arrow_module(const Path& file, std::string_view kind);

}  // namespace zrun

extern "C" const zrun::ArrowModule* zrun_arrow_module();
