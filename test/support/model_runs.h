#pragma once

#include <zrun/model.h>

#include "runtime/api/state.h"
#include "test/support/scratch_folder.h"

#include "test/support/library_ranks.h"
#include "test/support/scratch_folder.h"

namespace zrun::test {

inline Path tiny_model(std::string_view name) { return source_path("test/fixtures/models") / name; }

// Runs work(Model&, Job&) on a thread for each rank, and returns the results by rank.
template <class Work>
auto on_models(int ranks, const Path& folder, ModelOptions options, const Work& work) {
  options.optimizer.threads = options.optimizer.threads.value_or(1);
  return on_jobs(ranks, [&](Job& job) {
    Model model(job, folder, options);
    return work(model, job);
  });
}

// Of many lengths, and each twice.
inline std::vector<Tokens> paired_prompts(int pairs) {
  std::vector<Tokens> prompts;
  for (int pair = 0; pair < pairs; ++pair) {
    Tokens prompt(1 + (pair * 5 % 12));
    std::iota(prompt.begin(), prompt.end(), 3 + pair);
    prompts.insert(prompts.end(), 2, prompt);
  }
  return prompts;
}

// All that a caller sees of some steps of sampling and learning.
struct ModelHistory {
  std::vector<Tokens> responses;
  TokenValues log_probs;
  std::vector<double> gradient_norms;

  void add_step(Model& model, const std::vector<Tokens>& prompts, const SampleOptions& options) {
    const std::vector<Sequence> sequences = model.sample(prompts, options);
    TokenValues weights;
    for (const Sequence& sequence : sequences) {
      responses.push_back(sequence.response);
      std::vector<float>& own = weights.emplace_back();
      for (const int32_t token : sequence.response) own.push_back(token % 2 == 0 ? 0.5F : -0.25F);
    }
    model.backward(sequences, weights);
    model.backward({sequences.back()}, {weights.back()});
    gradient_norms.push_back(model.optimizer().step({.learning_rate = 1e-3}, 1).gradient_norm);
    std::ranges::move(model.log_probs(sequences), std::back_inserter(log_probs));
  }

  double largest_gap(const ModelHistory& other) const {
    double gap = 0;
    for (size_t i = 0; i < log_probs.size(); ++i) {
      for (size_t j = 0; j < log_probs[i].size(); ++j) {
        const double own = std::abs(log_probs[i][j] - other.log_probs.at(i).at(j));
        gap = std::isnan(own) ? own : std::max(gap, own);
      }
    }
    return gap;
  }

  bool operator==(const ModelHistory&) const = default;
};

}  // namespace zrun::test
