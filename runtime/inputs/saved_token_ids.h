#pragma once

#include "checkpoint/model_files.h"
#include "data/tokenizer/tokenizer_definition.h"

namespace zrun {

// The ids at which generate() stops for a model with these files: those of generation_config.json, or without
// any there those of config.json. `folder` is for messages.
std::vector<int32_t> stop_token_ids(const SmallFiles& files, const Path& folder);

// Writes the ids of the tokenizer's start, end and pad tokens into config.json and generation_config.json, as
// transformers' Trainer does. Generation then stops at the end token, at `turn_ends`, and wherever it did.
void align_token_ids(const TokenizerDefinition& tokenizer, const std::vector<int32_t>& turn_ends,
                     const Path& folder, SmallFiles& files);

}  // namespace zrun
