#include "cli/plan/estimate.h"

#include "model/parameters.h"

namespace zrun {

StepTraffic traffic_of(const RunShape& shape) {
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

  // The traffic over the network and that within a host run side by side.
  const StepTraffic traffic = traffic_of(shape);
  const Sharding sharding = shape.sharding();
  const int ranks_on_host = sharding.hosts().largest();
  const auto seconds = [&](int64_t Traffic::* kind, double network_factor) {
    const double local = ranks_on_host > 1 ? static_cast<double>(traffic.rank.*kind) : 0;
    const double network = network_factor * static_cast<double>(traffic.link.*kind);
    return std::max(rates.host_link_bytes ? local / *rates.host_link_bytes : 0,
                    rates.link_bytes ? network / *rates.link_bytes : 0);
  };
  const double weights_s = seconds(&Traffic::weight_bytes, 1);
  const double gradients_s = seconds(&Traffic::gradient_bytes, traffic.pipeline_factor);
  const double forward_traffic_s = sharding.shards_weights() ? weights_s / 2 : weights_s;
  const double backward_traffic_s = gradients_s + (weights_s - forward_traffic_s);
  const double exposed_s =
      std::max(forward_traffic_s - (forward_s * (sharding.shards_weights() ? rounds : 1)), 0.0) +
      std::max(backward_traffic_s - ((round_s - forward_s) * (sharding.shards_gradients() ? rounds : 1)),
               0.0);
  const double step_s = (rounds * round_s) + exposed_s;
  return {.ranks = shape.ranks,
          .compute_s = rounds * round_s,
          .traffic_s = weights_s + gradients_s,
          .step_s = step_s,
          .tokens_per_second = static_cast<double>(config.samples_in_step(shape.ranks)) *
                               static_cast<double>(config.data.sequence_len) / step_s};
}

}  // namespace zrun
