#pragma once

#include <arrow/type_fwd.h>

#include <span>
#include <string>

namespace zrun {

struct ArrowColumn {
  std::string name;
  std::shared_ptr<arrow::Array> values;  // None for a column that is not used, which becomes null.
};

// A row as Python's json module would write it, so with NaN and Infinity. Arrow pads a struct with the
// members of all others, so null members are omitted. Throws an InputError that starts with `origin` for a
// value that JSON has no form for.
std::string row_as_json(std::span<const ArrowColumn> columns, int64_t row, int64_t max_bytes,
                        std::string_view origin);

}  // namespace zrun
