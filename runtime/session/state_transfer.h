#pragma once

#include "checkpoint/folder_writer.h"
#include "checkpoint/saved_state.h"
#include "checkpoint/weight_files.h"
#include "model/parameters.h"
#include "sharding/engine.h"

// Moves state between files and the engine, a bounded piece at a time. A rank touches only what it updates;
// Engine::publish_weights then gives the others their copy, if the stage keeps one.
namespace zrun {

// Where there is no master copy, the weights stand for it.
const Tensor& field_of(const StateSlice& slice, StateField field);

// Fills `out` with the initial values of these elements of the parameter. A value depends only on the seed,
// the parameter's name and the element's index, so it is the same at any number of ranks.
void draw_initial_weights(Stream& stream, const Parameter& parameter, uint64_t seed, Range elements,
                          const Tensor& out);

void draw_weights(const Engine& engine, uint64_t seed);
void load_weights(const Engine& engine, const WeightFiles& files);
void load_weights(const Engine& engine, SavedState& checkpoint);
// Loads the frozen model under an adapter, and quantizes it if the layout says so.
void load_base(const Engine& engine, const WeightFiles& files);
// Starts a new adapter's copies of modules and token rows from the base model's values.
void copy_from_base(const Engine& engine, const WeightFiles& files);
void load_checkpoint(Engine& engine, SavedState& checkpoint);

// A manifest with what the engine knows: its tensors, updates, ranks and stage.
proto::Manifest describe_engine(const Engine& engine);

// A view of the engine's state, which is read through `stream`. Valid while both live.
RankState owned_state(const Engine& engine, Stream& stream);

}  // namespace zrun
