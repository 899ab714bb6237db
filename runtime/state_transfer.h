#pragma once

#include "checkpoint/checkpoint_reader.h"
#include "checkpoint/folder_writer.h"
#include "checkpoint/weight_files.h"
#include "model/parameters.h"
#include "sharding/engine.h"

// Moves state between files and the engine, a bounded piece at a time. A rank touches only what it updates;
// Engine::publish_weights then gives the others their copy, if the stage keeps one.
namespace zrun {

void draw_weights(const Engine& engine, const DecoderSpec& spec, const DecoderParameters& parameters,
                  uint64_t seed);
void load_weights(const Engine& engine, const WeightFiles& files);
void load_checkpoint(const Engine& engine, CheckpointReader& checkpoint);

// A view of the engine's state, for writing. Valid while the engine lives.
RankState owned_state(const Engine& engine);

}  // namespace zrun
