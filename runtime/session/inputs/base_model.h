#pragma once

#include <map>
#include <string>

#include "checkpoint/resizing.h"
#include "checkpoint/weight_files.h"
#include "core/json.h"
#include "core/text.h"
#include "data/tokenizer/token_changes.h"
#include "model/parameters.h"

namespace zrun {

// A Hugging Face model folder, apart from its weights.
struct BaseModel {
  // `saved_type` is the type of the weights that the run will write.
  BaseModel(Path model_folder, DType saved_type);

  // Such as "bf16", or "bf16, with 6,979,321,856 of them in NF4".
  std::string describe_storage(DType type) const;

  // Throws unless the weights are exactly those that the config describes, apart from a tied head.
  WeightFiles open_weights() const;

  // Replaces `parameters`. open_weights() still gives the files as they are, and resized() adapts them.
  void resize(const Resizing& wanted);
  WeightFiles resized(const WeightFiles& stored) const;

  // Only the weights show whether a head that the config ties has values of its own. Untying it replaces
  // `parameters`.
  bool must_untie_head(const WeightFiles& weights) const;
  void untie_head(const Notify& notify);

  // For a plan, which downloads no weights, and so can only look at those that are there.
  void untie_head_by_local_weights(const Notify& notify);

  // Makes the saved config allow sequences of this length, or throws an InputError.
  void allow_positions(int64_t sequence_len, const Notify& notify);

  Path folder;
  // By name: the config and tokenizer files that go with every saved model. They are read once, at the start.
  std::map<std::string, std::string> companion_files;
  DecoderSpec spec;
  DecoderParameters parameters;
  bool was_untied = false;                      // If so, it needs more memory than was first planned.
  int64_t stored_vocabulary = spec.vocabulary;  // The embedding's rows in the files.
  std::optional<Resizing> resizing;
  TokenChanges token_changes;  // The run's tokenizer is that of `folder`, with these changes.

 private:
  void set_in_saved_config(const std::string& key, const Json& value);
};

}  // namespace zrun
