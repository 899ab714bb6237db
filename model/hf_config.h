#pragma once

#include "core/json.h"
#include "core/text.h"
#include "model/spec.h"

namespace zrun {

// Reads a Hugging Face config.json in the spelling of transformers 4 or 5. Anything in it that would change
// the arithmetic and that zrun lacks is refused by name.
DecoderSpec parse_hf_config(const JsonFields& config);

// Whether zrun trains this model_type.
bool is_known_family(const JsonFields& config);

// The "architectures" to save a known family's model with, if its config names the class without the head.
std::optional<Json> architectures_with_head(const JsonFields& config);

// Whether a model that was trained on `sequence_len` tokens must be saved with that as its
// max_position_embeddings, which it then notes. Throws an InputError if that would change the rope. It takes
// the config of any architecture.
bool needs_more_positions(const JsonFields& config, int64_t sequence_len, const Notify& notify);

// Throws an InputError if the config makes transformers load other weight files than the usual ones.
void refuse_named_weights(const JsonFields& config);

}  // namespace zrun
