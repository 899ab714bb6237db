#pragma once

#include "core/json.h"
#include "model/spec.h"

namespace zrun {

// Reads a Hugging Face config.json in the spelling of transformers 4 or 5. Anything in it that would change
// the arithmetic and that zrun lacks is refused by name.
DecoderSpec parse_hf_config(const JsonFields& config);

}  // namespace zrun
