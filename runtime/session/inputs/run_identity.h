#pragma once

#include <map>
#include <string>
#include <vector>

#include "checkpoint/saved_state.h"
#include "runtime/session/inputs/weight_source.h"

namespace zrun {

// The settings that decide what a run computes, as named texts. Checkpoints record them, and a resume
// compares them. Released checkpoints hold these names and spellings, so to change a spelling, give it a new
// name.
using Settings = std::map<std::string, std::string>;

// What gives an adapter's stored numbers their meaning. Empty without an adapter.
Settings adapter_settings(const DecoderSpec& spec, const WeightSource& source);

void record_settings(const Settings& settings, proto::RunFacts& facts);

// A setting that only one side has does not count as changed.
std::vector<std::string> changed_names(const Settings& now, const proto::RunFacts& saved);

// As "learning_rate (0.001 then, 0.0001 now)".
std::string describe_changes(const std::vector<std::string>& names, const Settings& now,
                             const proto::Manifest& saved);

struct ModelIdentity {
  Settings model;  // From arithmetic_settings().
  Settings adapter;
};

// Throws an InputError if this model would give the checkpoint's numbers another meaning.
void require_same_meaning(const ModelIdentity& identity, const SavedState& checkpoint);

std::string make_run_id(std::string_view facts);

// The run that a checkpoint belongs to.
std::string run_id_of(const proto::Manifest& saved);

}  // namespace zrun
