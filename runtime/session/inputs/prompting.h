#pragma once

#include "data/tokenizer/tokenizer_folder.h"
#include "runtime/session/inputs/base_model.h"

namespace zrun {

// The files that say how a model is prompted and stopped, as a run saves them.
class PromptingFiles {
 public:
  explicit PromptingFiles(const BaseModel& model);

  // Valid while this lives.
  TokenizerFolder folder() const { return {path_, &texts_}; }

 private:
  Path path_;
  std::map<std::string, std::string> texts_;
};

}  // namespace zrun
