#pragma once

#include <zrun/model.h>

#include "runtime/session/objective.h"

namespace zrun {

// The sum of weight * log-probability over the tokens of the responses. Its arguments must outlive it.
class WeightedLogProbs final : public Objective {
 public:
  // Fills micro-batches with the sequences in order. `weights` may be null if no gradient is wanted.
  WeightedLogProbs(const std::vector<Sequence>& sequences, const TokenValues* weights, int64_t most_tokens)
      : sequences_(sequences), weights_(weights) {
    int64_t room = 0;
    for (size_t index = 0; index < sequences.size(); ++index) {
      const auto& [prompt, response] = sequences[index];
      if (response.empty()) continue;
      const int64_t length = std::ssize(prompt) + std::ssize(response);
      if (length > room) {
        members_.emplace_back();
        room = most_tokens;
      }
      members_.back().push_back(index);
      room -= length;
    }
  }

  int64_t micro_batches() const override { return std::ssize(members_); }

  MicroBatch micro_batch(int64_t index) const override {
    MicroBatch batch;
    for (const size_t member : members_[index]) {
      const auto& [prompt, response] = sequences_[member];
      Tokens tokens = prompt;
      Tokens labels(prompt.size(), -1);
      tokens.insert(tokens.end(), response.begin(), response.end());
      labels.insert(labels.end(), response.begin(), response.end());
      batch.add_sample(tokens, labels);
      if (weights_ != nullptr) {
        std::ranges::copy((*weights_)[member], std::back_inserter(batch.target_weights));
      }
    }
    return batch;
  }

  float scale() const override { return -1; }  // A cross-entropy is minus a log-probability.

  TokenValues by_sequence(const std::vector<std::vector<float>>& by_micro_batch) const {
    TokenValues values(sequences_.size());
    for (size_t index = 0; index < members_.size(); ++index) {
      auto next = by_micro_batch[index].begin();
      for (const size_t member : members_[index]) {
        values[member].assign(next, next + std::ssize(sequences_[member].response));
        next += std::ssize(values[member]);
      }
    }
    return values;
  }

 private:
  const std::vector<Sequence>& sequences_;
  const TokenValues* weights_;
  std::vector<std::vector<size_t>> members_;  // The indices of each micro-batch's sequences.
};

}  // namespace zrun
