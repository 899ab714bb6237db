#pragma once

#include "checkpoint/model_files.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// Gives `files` all chat templates of the tokenizer in `folder`, also those in its subfolder.
void keep_chat_templates(const Path& folder, SmallFiles& files);

// Gives `files` the chat templates that the run trains with, and no other that transformers might choose.
void save_chat_templates(const Config& config, const Path& model_folder, SmallFiles& files,
                         const Notify& notify);

}  // namespace zrun
