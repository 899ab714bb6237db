#include "runtime/session/replica.h"

namespace zrun {

MemoryPlan plan_memory(const DecoderSpec& spec, const DecoderParameters& parameters,
                       const ReplicaOptions& options, int rank, int ranks) {
  Arena counting;
  const Engine::Buffers engine(counting, {&parameters.layout, options.engine, rank, ranks});
  const Activations decoder(counting, spec, parameters, options.decoder);
  return counting.taken();
}

Replica::Replica(const DecoderSpec& spec, const DecoderParameters& parameters, const ReplicaOptions& options,
                 Device& device, Communicator& communicator, Trace* trace)
    : arena(device, plan_memory(spec, parameters, options, communicator.rank(), communicator.ranks())),
      engine(device, communicator, parameters.layout, options.engine, arena, trace),
      decoder(engine.streams(), spec, parameters, Activations(arena, spec, parameters, options.decoder)) {}

}  // namespace zrun
