#pragma once

#include "comm/shared_memory.h"
#include "runtime/session/session.h"

namespace zrun::test {

// An engine and a decoder on any device, for tests of what lies below a Session.
struct Replica {
  Replica(const DecoderSpec& spec, const DecoderParameters& parameters, const ReplicaOptions& options,
          Device& device, Communicator& communicator)
      : plan(plan_memory(spec, parameters, options, communicator.rank(), communicator.ranks())),
        arena(
            device, plan,
            plan.total_shared_bytes() > 0 ? share_memory(communicator, plan.total_shared_bytes()) : nullptr),
        engine(device, communicator, parameters.layout, options.engine, arena),
        decoder(engine.streams(), spec, parameters, Activations(arena, spec, parameters, options.decoder)) {}

  MemoryPlan plan;
  Arena arena;
  Engine engine;
  Decoder decoder;
};

}  // namespace zrun::test
