// Reinforcement learning with GSPO: a model with random weights learns to answer with the letter e.
//
//   mpirun -np 2 gspo examples/tiny-llama FOLDER 50
//
// Run it again with more steps, on any number of ranks, and it resumes exactly where it stopped.

#include <zrun/model.h>

#include <iostream>

#include "gspo_loss.h"

namespace {

constexpr size_t group_size = 8;
constexpr int updates_per_sample = 2;

double reward_for(const std::string& text) {
  if (text.empty()) return 0;
  return static_cast<double>(std::ranges::count(text, 'e')) / static_cast<double>(text.size());
}

// Samples from the current weights, trains on the samples, and returns the mean reward.
double improve(zrun::Model& model, const std::vector<zrun::Tokens>& prompts) {
  const std::vector<zrun::Sequence> sequences = model.sample(prompts, {.max_new_tokens = 4});
  std::vector<double> rewards(sequences.size());
  for (size_t i = 0; i < sequences.size(); ++i) rewards[i] = reward_for(model.decode(sequences[i].response));
  const std::vector<double> advantages = gspo::advantages_of(rewards, group_size);

  const zrun::TokenValues old_log_probs = model.log_probs(sequences);
  for (int update = 0; update < updates_per_sample; ++update) {
    const zrun::TokenValues log_probs = update == 0 ? old_log_probs : model.log_probs(sequences);
    model.backward(sequences, gspo::loss_of(log_probs, old_log_probs, advantages).derivatives);
    model.optimizer().step({.learning_rate = 5e-3}, 1.0);
  }
  return gspo::mean_of(rewards);
}

void train(const std::string& base_model, const std::string& folder, int64_t steps) {
  zrun::Job job({.notify = [](const std::string& line) { std::cerr << line << '\n'; }});
  // For a pretrained model, remove reinit_weights and use a far lower learning rate.
  zrun::Model model(
      job, base_model,
      {.sequence_len = 32, .micro_batch_size = 6, .sampling_batch_size = 16, .reinit_weights = true});
  zrun::Optimizer& optimizer = model.optimizer();
  optimizer.resume(folder);

  std::vector<zrun::Tokens> prompts;
  for (const char* text : {"Say something:", "Your turn:", "Go on:", "What now?"}) {
    prompts.insert(prompts.end(), group_size, model.encode(text));
  }
  while (optimizer.steps() < steps) {
    const double reward = improve(model, prompts);
    if (job.rank() == 0) std::cout << "step " << optimizer.steps() << " reward " << reward << '\n';
  }
  optimizer.save(folder, {.keep = 1});
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.size() != 3) throw zrun::Error(zrun::ExitStatus::bad_input, "usage: gspo MODEL FOLDER STEPS");
    train(words[0], words[1], std::stoll(words[2]));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
