#include "runtime/train/training_step.h"

#include "runtime/session/state_transfer.h"

namespace zrun {

void fill_replica(Replica& replica, const RunSetup& setup) {
  if (setup.source.checkpoint) {
    load_checkpoint(replica.engine, *setup.source.checkpoint);
  } else if (setup.source.model) {
    load_weights(replica.engine, *setup.source.model);
  } else {
    draw_weights(replica.engine, setup.config.seed);
  }
  if (setup.source.base) load_base(replica.engine, *setup.source.base);
  replica.engine.finish();
}

StepGradients compute_gradients(Replica& replica, const Batch& batch, uint64_t seed, int64_t step) {
  const TokenCounts tokens = batch.count_tokens();
  const auto loss_scale = static_cast<float>(1 / static_cast<double>(tokens.targets));
  const auto train = [&](Round& round) {
    replica.decoder.train(round, batch.micro_batch(round.micro_batch()), loss_scale,
                          random_key(seed, RandomPurpose::dropout, step));
  };
  return {replica.engine.accumulate_gradients({batch.micro_batches(), replica.decoder.training_order(), train,
                                               random_key(seed, RandomPurpose::gradient_rounding, step)}),
          tokens};
}

}  // namespace zrun
