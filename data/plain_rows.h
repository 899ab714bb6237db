#pragma once

#include "core/json.h"
#include "data/sample.h"
#include "data/source.h"
#include "data/tokenizer/tokenizer.h"

// Encoders for the dataset types that need no chat template.
namespace zrun {

EncodedRow encode_tokenized_row(const JsonFields& row, int64_t vocabulary);
EncodedRow encode_text_row(const JsonFields& row, const DatasetSource& source, Tokenizer& tokenizer);

// As in TRL, the prompt and the completion are tokenized as one text, which then gets an EOS token.
EncodedRow encode_prompt_completion_row(const Json& row, const std::string& origin,
                                        const DatasetSource& source, Tokenizer& tokenizer);

// Encodes a row of `type: input_output`: texts with a flag each. No special token is added.
EncodedRow encode_segments_row(const Json& row, const std::string& origin, const DatasetSource& source,
                               Tokenizer& tokenizer);

// Also accepts a number, because spreadsheets and pandas store an answer such as 42 as one. Null is empty.
std::string text_of_cell(const Json& value, std::string_view column, const std::string& origin);

// Appends the text's token ids, the tokenizer's suffix and exactly one EOS token.
void append_whole_text(Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>& ids);

// Appends the tokenizer's suffix and exactly one EOS token, after a text whose last token is `last`.
void append_text_end(const Tokenizer& tokenizer, std::optional<int32_t> last, std::vector<int32_t>& ids);

// Encodes an Alpaca row: optional system text and history, an instruction and its output. Errors start with
// `origin`.
EncodedRow encode_alpaca_row(const Json& row, const std::string& origin, const DatasetSource& source,
                             Tokenizer& tokenizer);

}  // namespace zrun
