#pragma once

#include "checkpoint/model_files.h"
#include "data/tokenizer/tokenizer_definition.h"

namespace zrun {

// Writes the ids of the tokenizer's start, end and pad tokens into config.json and generation_config.json, as
// transformers' Trainer does. Generation then stops at the EOS token, at `turn_ends`, and at the model's
// earlier stop tokens.
void align_token_ids(const TokenizerDefinition& tokenizer, const std::vector<int32_t>& turn_ends,
                     const Path& folder, SmallFiles& files);

}  // namespace zrun
