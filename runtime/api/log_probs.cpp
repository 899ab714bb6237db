// Model's log-probabilities, and their gradient.

#include "comm/every_rank.h"
#include "runtime/api/model_arguments.h"
#include "runtime/api/shared_lists.h"

namespace zrun {
namespace {

// The indices of a micro-batch's sequences.
using Members = std::vector<size_t>;

// In order, each as full as it can be. A sequence without a response is in none.
std::vector<Members> form_micro_batches(const std::vector<Sequence>& sequences, int64_t most_tokens) {
  std::vector<Members> micro_batches;
  int64_t room = 0;
  for (size_t index = 0; index < sequences.size(); ++index) {
    const auto& [prompt, response] = sequences[index];
    if (response.empty()) continue;
    const int64_t length = std::ssize(prompt) + std::ssize(response);
    if (length > room) {
      micro_batches.emplace_back();
      room = most_tokens;
    }
    micro_batches.back().push_back(index);
    room -= length;
  }
  return micro_batches;
}

MicroBatch micro_batch_of(const std::vector<Sequence>& sequences, const Members& members) {
  MicroBatch batch;
  for (const size_t index : members) {
    const auto& [prompt, response] = sequences[index];
    Tokens tokens = prompt;
    Tokens labels(prompt.size(), -1);
    tokens.insert(tokens.end(), response.begin(), response.end());
    labels.insert(labels.end(), response.begin(), response.end());
    batch.add_sample(tokens, labels);
  }
  return batch;
}

// Has the engine `run` passes over all micro-batches. A rank without one in a round gets no members.
void for_each_round(const detail::ModelState& model, const std::vector<Sequence>& sequences,
                    void (Engine::*run)(const Pass&), std::span<const int> borrow_order,
                    const std::function<void(Round&, const Members&)>& compute) {
  const std::vector<Members> micro_batches = form_micro_batches(sequences, model.micro_batch_tokens());
  Engine& engine = model.optimizer->state().enter();
  for_each_chunk({0, std::ssize(micro_batches)}, engine.pass_capacity(), [&](Range numbers) {
    const auto compute_own = [&](Round& round) {
      const std::optional<int64_t> number = round.micro_batch();
      compute(round, number ? micro_batches[numbers.begin + *number] : Members{});
    };
    (engine.*run)({numbers.size(), borrow_order, compute_own});
  });
}

void agree_on_sequences(const detail::ModelState& model, std::string_view call,
                        const std::vector<Sequence>& sequences, const TokenValues* weights) {
  std::string arguments;
  on_every_rank(model.ranks(), [&] {
    model.optimizer->state().require_all_weights();
    require_sequences(model, sequences);
    if (weights != nullptr) require_token_weights(sequences, *weights);
    for (size_t index = 0; index < sequences.size(); ++index) {
      append_list(arguments, sequences[index].prompt);
      append_list(arguments, sequences[index].response);
      if (weights != nullptr) append_list(arguments, (*weights)[index]);
    }
  });
  require_same_arguments(call, arguments, model.ranks());
}

}  // namespace

TokenValues Model::log_probs(const std::vector<Sequence>& sequences) {
  agree_on_sequences(*state_, "log_probs", sequences, nullptr);
  const Decoder& decoder = state_->replica->decoder;
  TokenValues values(sequences.size());
  const auto score = [&](Round& round, const Members& members) {
    const std::vector<float> losses = decoder.target_losses(round, micro_batch_of(sequences, members));
    auto loss = losses.begin();
    for (const size_t index : members) {
      values[index].resize(sequences[index].response.size());
      for (float& value : values[index]) value = -*loss++;
    }
  };
  for_each_round(*state_, sequences, &Engine::run_forward, decoder.evaluation_order(), score);
  share_lists(values, state_->ranks());
  return values;
}

void Model::backward(const std::vector<Sequence>& sequences, const TokenValues& weights) {
  agree_on_sequences(*state_, "backward", sequences, &weights);
  const Decoder& decoder = state_->replica->decoder;
  const auto train = [&](Round& round, const Members& members) {
    MicroBatch batch = micro_batch_of(sequences, members);
    for (const size_t index : members) {
      batch.target_weights.insert(batch.target_weights.end(), weights[index].begin(), weights[index].end());
    }
    decoder.train(round, batch, -1);  // A target's loss is minus its log-probability.
  };
  for_each_round(*state_, sequences, &Engine::add_gradients, decoder.training_order(), train);
}

}  // namespace zrun
