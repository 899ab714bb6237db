#pragma once

#include "checkpoint/model_files.h"
#include "runtime/config/config.h"
#include "runtime/session/inputs/vocabulary.h"

namespace zrun {

// A model must be prompted and stopped as it was trained, so its `files` get the run's tokenizer, chat
// templates and token ids. Throws an InputError for eot_tokens that the tokenizer lacks.
void adapt_tokenizer_files(const Config& config, const Path& model_folder,
                           std::optional<RunTokenizer> tokenizer, SmallFiles& files, const Notify& notify);

// The `files` of a merged model get the tokenizer, chat templates and token ids of its adapter.
void take_adapters_tokenizer(FileSystem& disk, const Path& model_folder, const Path& adapter,
                             SmallFiles& files);

// The files that say how a model is prompted and stopped, as a run saves them.
SmallFiles prompting_files(const BaseModel& model);

}  // namespace zrun
