#pragma once

#include <functional>
#include <span>

#include "core/text_file.h"
#include "data/source.h"
#include "data/tokenizer/tokenizer_pool.h"

namespace zrun {

// Tokenizes a file as one document, a few blocks at a time, so that memory does not grow with the file.
void encode_text_file(TextFile& file, TokenizerPool& pool,
                      const std::function<void(std::span<const int32_t>)>& sink);

}  // namespace zrun
