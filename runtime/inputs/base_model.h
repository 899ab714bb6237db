#pragma once

#include <map>
#include <string>

#include "checkpoint/weight_files.h"
#include "model/parameters.h"

namespace zrun {

// A Hugging Face model folder, apart from its weights.
struct BaseModel {
  // `saved_type` is the type of the weights that the run will write.
  BaseModel(Path model_folder, DType saved_type, std::optional<LoraSpec> lora = {});

  // Throws unless the weights are exactly those that the config describes.
  WeightFiles open_weights() const;

  Path folder;
  // By name: the config and tokenizer files that go with every saved model. They are read once, at the start.
  std::map<std::string, std::string> companion_files;
  DecoderSpec spec;
  DecoderParameters parameters;
};

}  // namespace zrun
