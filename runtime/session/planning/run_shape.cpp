#include "runtime/session/planning/run_shape.h"

namespace zrun {
namespace {

// From NCCL 2.28's defaults over NVLink, which takes the most: a connection has 32 channels of 12 MiB. Rings
// and trees need three between them. An all-to-all needs one for each other GPU of a host of eight; peers
// on other hosts share their buffers.
int64_t estimate_nccl_bytes(const Sharding& sharding) {
  if (sharding.options.device != DeviceKind::cuda || sharding.ranks == 1) return 0;
  constexpr int64_t connection_bytes = 384 * mebi;
  const bool sends_to_peers = sharding.reduces_in_order() || sharding.keeps_host_copy();
  return connection_bytes * (3 + (sends_to_peers ? std::min(sharding.ranks - 1, 7) : 0));
}

}  // namespace

ReplicaOptions RunShape::replica_options() const {
  const int64_t tokens = config.batch.micro_batch_size * config.data.sequence_len;
  return {.engine = {.stage = config.sharding.zero_stage,
                     .reduction = config.sharding.reduction,
                     .weight_type = config.trained_type(),
                     .state_type = config.state_type(),
                     .micro_batches = micro_batches(),
                     .device = device,
                     .gradient_type = config.sharding.gradient_dtype,
                     .offloads_state = config.sharding.offload_optimizer,
                     .frozen_type = config.model.weight_type(),
                     .seed = config.seed,
                     .offloads_frozen = config.model.layer_offloading,
                     .hosts = hosts,
                     .hybrid_sharding = config.sharding.hybrid_sharding,
                     // A CPU's matmul adds to its output in several passes, and so do tiles.
                     .writes_layer_gradients_once = device == DeviceKind::cuda && !config.model.is_tiled(),
                     .overlaps_update = device == DeviceKind::cuda},
          .decoder = {.type = config.model.weight_type(),
                      .samples = config.batch.micro_batch_size,
                      .longest_sample = config.data.sequence_len,
                      .recompute = config.model.gradient_checkpointing,
                      .device = device,
                      .offloads_inputs = config.model.activation_offloading,
                      .packed_samples =
                          config.data.sample_packing ? std::min(config.data.packing.most_samples, tokens) : 0,
                      .sampled_sequences = config.generation.enabled ? 1 : 0,
                      .tiling = {config.model.is_tiled(), config.model.tiled_mlp_num_shards}}};
}

HardwareOptions RunShape::hardware_options() const {
  return {.collectives = collective_calls(sharding()),
          .hosts = hosts,
          .threads = config.hardware.threads,
          .timeout = config.hardware.ddp_timeout,
          .decoder = &model->spec,
          .decoder_type = config.model.weight_type(),
          .decoder_samples = config.generation.enabled,
          .tf32 = config.hardware.tf32,
          .times_operations = config.logging.profile};
}

Footprint RunShape::footprint(int rank) const {
  Footprint footprint{.arena = plan_memory(model->spec, model->parameters, replica_options(), rank, ranks),
                      .device = device,
                      .nccl_bytes = estimate_nccl_bytes(sharding(rank))};
  if (!config.saving.save_from_copy) return footprint;
  const Sharding own = sharding(rank);
  for (int unit = 0; unit < own.layout->unit_count(); ++unit) {
    const int64_t elements = own.owned(unit).size();
    footprint.save_copy_bytes += stored_bytes(config.trained_type(), elements) +
                                 (own.state_vectors() * stored_bytes(config.state_type(), elements));
  }
  return footprint;
}

}  // namespace zrun
