#pragma once

#include "data/files/row_stream.h"

// Arrow brings some forty libraries, so it lives in a module that only a run with a Parquet file loads.
// The caller owns the result. Throws an InputError.
extern "C" zrun::RowStream* zrun_open_parquet(const char* path, int64_t max_row_bytes);
