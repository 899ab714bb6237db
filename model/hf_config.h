#pragma once

#include <map>

#include "core/json.h"
#include "core/text.h"
#include "model/spec.h"

namespace zrun {

// Reads a Hugging Face config.json in the spelling of transformers 4 or 5. An option that would change the
// arithmetic and that zrun lacks is refused by name.
DecoderSpec parse_hf_config(const JsonFields& config);

// The settings that change the arithmetic but no tensor's shape, by their keys in config.json. Checkpoints
// store this text and a resume compares it, so the text of an existing key must not change.
std::map<std::string, std::string> arithmetic_settings(const DecoderSpec& spec);

// Whether zrun trains this model_type.
bool is_known_family(const JsonFields& config);

// If the config names a known family's class without the head, as LlamaModel, returns the "architectures"
// to save the trained model with.
std::optional<Json> architectures_with_head(const JsonFields& config);

// Whether the saved model's max_position_embeddings must be raised to `sequence_len`; if so, tells the user.
// Throws an InputError if raising it would change the rope. Accepts the config of any architecture.
bool needs_more_positions(const JsonFields& config, int64_t sequence_len, const Notify& notify);

// Throws an InputError if the config makes transformers load other weight files than the usual ones.
void refuse_named_weights(const JsonFields& config);

}  // namespace zrun
