#pragma once

#include <functional>
#include <span>

#include "core/text_file.h"
#include "data/tokenizer/tokenizer_pool.h"

namespace zrun {

// The longest line of JSON, and the longest stretch of plain text without a break between words.
constexpr int64_t max_text_bytes = 64 * mebi;

// Tokenizes a file as one document, a few blocks at a time, so that memory does not grow with the file.
void encode_text_file(TextFile& file, TokenizerPool& pool,
                      const std::function<void(std::span<const int32_t>)>& sink);

}  // namespace zrun
