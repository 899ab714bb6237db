// GSPO's loss, as weights for Model::backward.
#pragma once

#include <zrun/model.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gspo {

template <class Values>
double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// Standardizes each reward within its group, which is `group_size` consecutive responses to one prompt.
inline std::vector<double> advantages_of(std::span<const double> rewards, std::size_t group_size) {
  std::vector<double> advantages;
  for (std::size_t first = 0; first < rewards.size(); first += group_size) {
    const std::span group = rewards.subspan(first, group_size);
    const double mean = mean_of(group);
    double squares = 0;
    for (const double reward : group) squares += (reward - mean) * (reward - mean);
    const double deviation = std::sqrt(squares / static_cast<double>(group_size - 1));
    for (const double reward : group) advantages.push_back((reward - mean) / (deviation + 1e-4));
  }
  return advantages;
}

struct Loss {
  double value = 0;
  zrun::TokenValues derivatives;  // With respect to each log-probability.
};

// The mean of -min(q A, clip(q) A), where q is the geometric mean of a response's probability ratios.
inline Loss loss_of(const zrun::TokenValues& log_probs, const zrun::TokenValues& old_log_probs,
                    std::span<const double> advantages) {
  const auto responses = static_cast<double>(log_probs.size());
  Loss loss;
  for (std::size_t i = 0; i < log_probs.size(); ++i) {
    const double ratio = std::exp(mean_of(log_probs[i]) - mean_of(old_log_probs[i]));
    const double gain = ratio * advantages[i];
    const double clipped_gain = std::clamp(ratio, 1 - 3e-4, 1 + 4e-4) * advantages[i];
    loss.value -= std::min(gain, clipped_gain) / responses;
    const std::size_t tokens = log_probs[i].size();
    const double derivative = gain <= clipped_gain ? -gain / responses / static_cast<double>(tokens) : 0;
    loss.derivatives.emplace_back(tokens, static_cast<float>(derivative));
  }
  return loss;
}

}  // namespace gspo
