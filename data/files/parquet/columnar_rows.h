#pragma once

#include "data/files/arrow_module.h"

namespace zrun {

std::unique_ptr<RowStream> open_parquet_rows(const Path& path, const ColumnOptions& options);
std::unique_ptr<RowStream> open_arrow_rows(const Path& path, const ColumnOptions& options);

}  // namespace zrun
