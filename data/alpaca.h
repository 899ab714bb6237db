#pragma once

#include "core/json.h"
#include "data/sample.h"
#include "data/source.h"
#include "data/tokenizer/tokenizer.h"

namespace zrun {

// An instruction and its output, after any system text and earlier exchanges. Errors start with `origin`.
EncodedRow encode_alpaca_row(const Json& row, const std::string& origin, const DatasetSource& source,
                             Tokenizer& tokenizer);

}  // namespace zrun
