#pragma once

#include <arrow/result.h>
#include <arrow/type_fwd.h>

#include "core/error.h"
#include "data/files/arrow_module.h"

// What the files of the Arrow module share.
namespace zrun {

inline void require_ok(const arrow::Status& status) {
  if (status.IsOutOfMemory()) throw std::bad_alloc();
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class Value>
Value value_of(arrow::Result<Value> result) {
  require_ok(result.status());
  return std::move(result).ValueUnsafe();
}

// Calls `read`, and turns Arrow's errors into an InputError that names the file.
template <class Read>
auto reading(const Path& file, std::string_view format, const Read& read) {
  try {
    return read();
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw SystemError("out of memory while reading {}; it is damaged, or its batches of rows are too large",
                      file.string());
  } catch (const std::exception& error) {
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find_last_not_of(". \n") + 1);
    throw InputError(
        "cannot read {} as {}: {}; it may be truncated or damaged, so download or write it again",
        file.string(), format, reason);
  }
}

struct ArrowColumn {
  std::string name;
  std::shared_ptr<arrow::Array> values;  // None for a column that is not used, which becomes null.
};

// A row as Python's json module would write it, so with NaN and Infinity. Arrow pads a struct with the
// members of all others, so null members are omitted. Throws an InputError that starts with `origin` for a
// value that JSON has no form for.
std::string row_as_json(std::span<const ArrowColumn> columns, int64_t row, std::string_view origin);

std::unique_ptr<RowStream> open_columnar_rows(const Path& path, FileFormat format,
                                              const ColumnFilter& is_used);

}  // namespace zrun
