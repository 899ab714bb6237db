#pragma once

#include "data/chat/conversation.h"
#include "data/chat/rendered_chat.h"
#include "data/sample.h"
#include "data/tokenizer/tokenizer.h"

namespace zrun {

// The tokens at which generate() will stop, and in which turns they are trained.
struct StopTokens {
  StopTokens(const DatasetSource& source, std::span<const int32_t> model_stop_ids,
             const Tokenizer& tokenizer);

  // Returns nullopt if the token is not a stop token.
  std::optional<TrainedEnds> trained_ends(int32_t token) const;

  int32_t eos;
  std::vector<int32_t> end_of_turn;
  TrainedEnds train_on_eos;
  TrainedEnds train_on_eot;
};

// Sets the labels of `row`, which has the tokens of `rendered`, and adds how its turns end to its findings.
// Turns that start after `longest_row` tokens are skipped.
void label_turns(const Conversation& conversation, const RenderedChat& rendered, const StopTokens& stops,
                 int64_t longest_row, Tokenizer& tokenizer, EncodedRow& row);

}  // namespace zrun
