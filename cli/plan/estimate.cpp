#include "cli/plan/estimate.h"

#include "model/parameters.h"

namespace zrun {

Traffic traffic_of(const RunShape& shape) {
  return step_traffic(shape.sharding(), borrow_order(shape.model->parameters));
}

// Gradient traffic overlaps the backward passes. Weight traffic overlaps the forward passes, or both in
// stage 3. Stages 0 and 1 send gradients only in the last round, and stages 1 and 2 weights only in the
// first.
Estimate estimate_step(const RunShape& shape, const Rates& rates) {
  const Config& config = shape.config;
  const SampleFlops sample =
      shape.model->parameters.sample_flops(config.data.sequence_len, config.data.sequence_len);
  const auto rounds = static_cast<double>(shape.rounds());
  const auto samples =
      static_cast<double>(std::min(config.batch.micro_batch_size, config.samples_in_step(shape.ranks)));
  const double round_s =
      samples * (config.model.gradient_checkpointing ? sample.with_recomputation() : sample.total()) /
      rates.flops;
  const double forward_s = samples * sample.forward / rates.flops;

  const Traffic traffic = traffic_of(shape);
  const auto seconds = [&](int64_t bytes) {
    return rates.link_bytes ? static_cast<double>(bytes) / *rates.link_bytes : 0;
  };
  const Sharding sharding = shape.sharding();
  const double weights_s = seconds(traffic.weight_bytes);
  const double forward_traffic_s = sharding.shards_weights() ? weights_s / 2 : weights_s;
  const double backward_traffic_s = seconds(traffic.gradient_bytes) + (weights_s - forward_traffic_s);
  const double exposed_s =
      std::max(forward_traffic_s - (forward_s * (sharding.shards_weights() ? rounds : 1)), 0.0) +
      std::max(backward_traffic_s - ((round_s - forward_s) * (sharding.shards_gradients() ? rounds : 1)),
               0.0);
  const double step_s = (rounds * round_s) + exposed_s;
  return {.ranks = shape.ranks,
          .compute_s = rounds * round_s,
          .traffic_s = seconds(traffic.total_bytes()),
          .step_s = step_s,
          .tokens_per_second = static_cast<double>(config.samples_in_step(shape.ranks)) *
                               static_cast<double>(config.data.sequence_len) / step_s};
}

}  // namespace zrun
