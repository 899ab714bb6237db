#pragma once

#include "checkpoint/model_files.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// A model must be prompted and stopped as it was trained, so its files get the run's chat template and end
// tokens. Throws an InputError for special_tokens that the tokenizer in `model_folder` cannot take.
void adapt_tokenizer_files(const Config& config, const Path& model_folder, SmallFiles& files,
                           const Notify& notify);

}  // namespace zrun
