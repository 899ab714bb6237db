#pragma once

#include "core/json.h"
#include "data/sample.h"
#include "data/source.h"
#include "data/tokenizer/tokenizer.h"

// Encoders for the dataset types that need no chat template.
namespace zrun {

EncodedRow encode_tokenized_row(const JsonFields& row, int64_t vocabulary);
EncodedRow encode_text_row(const JsonFields& row, const DatasetSource& source, Tokenizer& tokenizer);

// Appends the text's token ids, the tokenizer's suffix and exactly one EOS token.
void append_whole_text(Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>& ids);

// Appends the tokenizer's suffix and exactly one EOS token, after a text whose last token is `last`.
void append_text_end(const Tokenizer& tokenizer, std::optional<int32_t> last, std::vector<int32_t>& ids);

// Encodes an Alpaca row: optional system text and history, an instruction and its output. Errors start with
// `origin`.
EncodedRow encode_alpaca_row(const Json& row, const std::string& origin, const DatasetSource& source,
                             Tokenizer& tokenizer);

}  // namespace zrun
