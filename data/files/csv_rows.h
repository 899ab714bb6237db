#pragma once

#include "data/files/row_stream.h"

namespace zrun {

// A table whose first row names the columns. Every cell is text, apart from a pre-tokenized row's lists.
std::unique_ptr<RowStream> open_csv_rows(const DatasetSource& source, const Path& path);

}  // namespace zrun
