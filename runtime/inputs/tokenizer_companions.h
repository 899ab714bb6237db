#pragma once

#include "checkpoint/model_files.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// Throws an InputError if special_tokens gives another bos_token or unk_token than the tokenizer's.
void refuse_other_special_tokens(const Config& config, const Path& model_folder);

// A model must be prompted and stopped as it was trained, so its files get the run's chat template and end
// tokens. Throws an InputError for special_tokens that the tokenizer in `model_folder` cannot take.
void adapt_tokenizer_files(const Config& config, const Path& model_folder, SmallFiles& files,
                           const Notify& notify);

}  // namespace zrun
