#pragma once

#include "data/files/row_stream.h"

namespace zrun {

// One object on each line, or one array of objects.
std::unique_ptr<RowStream> open_json_rows(const Path& path);

}  // namespace zrun
