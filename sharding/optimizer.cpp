#include "sharding/optimizer.h"

namespace zrun {

op::AdamW adamw_operation(const StateSlice& slice, const Parameter& parameter, const AdamWSettings& settings,
                          const Update& update) {
  constexpr double norm_guard = 1e-6;  // As in PyTorch's clip_grad_norm_.
  const double clipping = settings.max_grad_norm > 0
                              ? std::min(1.0, settings.max_grad_norm / (update.gradient_norm + norm_guard))
                              : 1;
  const TensorInfo& tensor = parameter.info;
  const double rate = update.learning_rate * parameter.rate_factor;
  const double weight_decay = tensor.shape.size() >= 2 ? settings.weight_decay : 0;
  const double correction1 = 1 - std::pow(settings.beta1, static_cast<double>(update.number));
  const double correction2 = 1 - std::pow(settings.beta2, static_cast<double>(update.number));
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
                           .decay = static_cast<float>(1 - (rate * weight_decay)),
                           .step_size = static_cast<float>(rate / correction1),
                           .inverse_sqrt_correction2 = static_cast<float>(1 / std::sqrt(correction2))},
          .random_key = random_key(settings.seed, RandomPurpose::rounding, update.number, tensor.name),
          .first_element = slice.elements.begin};
}

}  // namespace zrun
