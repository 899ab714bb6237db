#pragma once

#include "core/json.h"
#include "data/sample.h"
#include "data/source.h"
#include "data/tokenizer/tokenizer.h"

// The types of row that need no template.
namespace zrun {

EncodedRow encode_tokenized_row(const JsonFields& row, int64_t vocabulary);
EncodedRow encode_text_row(const JsonFields& row, const DatasetSource& source, Tokenizer& tokenizer);

// Appends the text's ids, the tokenizer's suffix, and one end-of-text token.
void append_whole_text(Tokenizer& tokenizer, std::string_view text, std::vector<int32_t>& ids);

// Appends what follows a text whose last id is `last`: the tokenizer's suffix, and one end-of-text token.
void append_text_end(const Tokenizer& tokenizer, std::optional<int32_t> last, std::vector<int32_t>& ids);

}  // namespace zrun
