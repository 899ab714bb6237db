#include "sharding/optimizer.h"

namespace zrun {

std::vector<AdamW> AdamWSettings::by_parameter(const ModelLayout& layout, double learning_rate) const {
  std::vector<AdamW> settings;
  settings.reserve(layout.parameters().size());
  for (const Parameter& parameter : layout.parameters()) {
    settings.push_back({learning_rate * parameter.traits.learning_rate_factor, beta1, beta2, epsilon,
                        parameter.traits.decays ? weight_decay : 0});
  }
  return settings;
}

double clipping_factor(double gradient_norm, double norm_limit) {
  constexpr double norm_guard = 1e-6;  // As in PyTorch's clip_grad_norm_.
  return std::min(1.0, norm_limit / (gradient_norm + norm_guard));
}

op::AdamW adamw_operation(const StateSlice& slice, const AdamW& settings, int64_t number, double clipping,
                          uint64_t rounding_key) {
  const double correction1 = 1 - std::pow(settings.beta1, static_cast<double>(number));
  const double correction2 = 1 - std::pow(settings.beta2, static_cast<double>(number));
  return {.gradient = slice.gradient,
          .weights = slice.weights,
          .master = slice.master,
          .exp_avg = slice.exp_avg,
          .exp_avg_sq = slice.exp_avg_sq,
          .coefficients = {.gradient_scale = static_cast<float>(clipping),
                           .beta1 = static_cast<float>(settings.beta1),
                           .one_minus_beta1 = static_cast<float>(1 - settings.beta1),
                           .beta2 = static_cast<float>(settings.beta2),
                           .one_minus_beta2 = static_cast<float>(1 - settings.beta2),
                           .epsilon = static_cast<float>(settings.epsilon),
                           .decay = static_cast<float>(1 - (settings.learning_rate * settings.weight_decay)),
                           .step_size = static_cast<float>(settings.learning_rate / correction1),
                           .inverse_sqrt_correction2 = static_cast<float>(1 / std::sqrt(correction2))},
          .random_key = rounding_key,
          .first_element = slice.elements.begin};
}

}  // namespace zrun
