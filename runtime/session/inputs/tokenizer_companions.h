#pragma once

#include "checkpoint/model_files.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// Throws an InputError if special_tokens gives another bos_token or unk_token than the tokenizer's, or if the
// tokenizer would spell out the special tokens of the run's chats.
void refuse_other_special_tokens(const Config& config, const Path& model_folder);

// A model must be prompted and stopped as it was trained, so its `files` get the run's tokenizer, chat
// templates and token ids. Throws an InputError for tokens that the tokenizer in `model_folder` lacks.
void adapt_tokenizer_files(const Config& config, const Path& model_folder, SmallFiles& files,
                           const Notify& notify);

// The `files` of a merged model get the tokenizer, chat templates and token ids of its adapter.
void take_adapters_tokenizer(FileSystem& disk, const Path& model_folder, const Path& adapter,
                             SmallFiles& files);

}  // namespace zrun
