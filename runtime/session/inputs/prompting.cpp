#include "runtime/session/inputs/prompting.h"

#include "checkpoint/model_files.h"

namespace zrun {

PromptingFiles::PromptingFiles(const BaseModel& model) : path_(model.folder), texts_(model.companion_files) {
  if (texts_.contains(std::string(config_name))) return;
  // An adapter is saved without a config.json, and uses that of its base.
  Json config = read_json_object(path_ / config_name, max_model_config_bytes);
  config["vocab_size"] = model.spec.vocabulary;
  texts_[std::string(config_name)] = config.dump();
}

}  // namespace zrun
