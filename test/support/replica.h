#pragma once

#include "runtime/session/session.h"

namespace zrun::test {

// An engine and a decoder on any device, for tests of what lies below a Session.
struct Replica {
  Replica(const DecoderSpec& spec, const DecoderParameters& parameters, const ReplicaOptions& options,
          Device& device, Communicator& communicator)
      : arena(device, plan_memory(spec, parameters, options, communicator.rank(), communicator.ranks())),
        engine(device, communicator, parameters.layout, options.engine, arena),
        decoder(engine.streams(), spec, parameters, Activations(arena, spec, parameters, options.decoder)) {}

  Arena arena;
  Engine engine;
  Decoder decoder;
};

}  // namespace zrun::test
