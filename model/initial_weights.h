#pragma once

#include "compute/device.h"
#include "model/parameters.h"

namespace zrun {

// Fills `out` with some elements of a trained parameter as transformers would draw them: normal matrices,
// norm weights of one, and zero for biases and the padding token; or as PEFT would: a uniform A and a zero B.
// An element's value depends on the seed and its name alone.
void draw_initial_weights(Stream& stream, const DecoderSpec& spec, const DecoderParameters& parameters,
                          uint64_t seed, int parameter, Range elements, const Tensor& out);

}  // namespace zrun
