#pragma once

#include "model/decoder.h"

namespace zrun {

struct ReplicaOptions {
  EngineOptions engine;
  DecoderOptions decoder;
};

// What a rank will allocate. It allocates nothing itself.
MemoryPlan plan_memory(const DecoderSpec& spec, const DecoderParameters& parameters,
                       const ReplicaOptions& options, int rank, int ranks);

// One rank's memory, with the engine and the model that live in it. `spec` and `parameters` must outlive it.
struct Replica {
  Replica(const DecoderSpec& spec, const DecoderParameters& parameters, const ReplicaOptions& options,
          Device& device, Communicator& communicator, Trace* trace = nullptr);

  Arena arena;
  Engine engine;
  Decoder decoder;
};

}  // namespace zrun
