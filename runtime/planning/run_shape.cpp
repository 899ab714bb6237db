#include "runtime/planning/run_shape.h"

namespace zrun {

ReplicaOptions RunShape::replica_options() const {
  const std::optional<ModelLayout>& base = model->parameters.base;
  const int64_t tokens = config.micro_batch_size * config.sequence_len;
  return {.engine = {.stage = config.zero_stage,
                     .reduction = config.reduction,
                     .weight_type = config.trained_type(),
                     .state_type = config.state_type(),
                     .micro_batches = micro_batches(),
                     .device = device,
                     .gradient_type = config.gradient_dtype,
                     .offloads_state = config.offload_optimizer,
                     .base = base ? &*base : nullptr,
                     .base_type = config.weight_type(),
                     .seed = config.seed},
          .decoder = {
              .type = config.weight_type(),
              .samples = config.micro_batch_size,
              .longest_sample = config.sequence_len,
              .recompute = config.gradient_checkpointing,
              .device = device,
              .offloads_inputs = config.activation_offloading,
              .packed_samples = config.sample_packing ? std::min(config.packing.most_samples, tokens) : 0}};
}

Footprint RunShape::footprint(int rank) const {
  Footprint footprint{.arena = plan_memory(model->spec, model->parameters, replica_options(), rank, ranks),
                      .device = device};
  if (!config.save_from_copy) return footprint;
  const Sharding own = sharding(rank);
  for (int unit = 0; unit < own.layout->unit_count(); ++unit) {
    const int64_t elements = own.owned(unit).size();
    footprint.save_copy_bytes += stored_bytes(config.trained_type(), elements) +
                                 (own.state_vectors() * stored_bytes(config.state_type(), elements));
  }
  return footprint;
}

}  // namespace zrun
