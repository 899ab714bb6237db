#pragma once

#include "data/chat/templates.h"
#include "data/chat/turn_labels.h"

namespace zrun {

// Renders and tokenizes a dataset's conversations, and finds the tokens to train. Thread-safe.
class ChatEncoder {
 public:
  // `source` must outlive it.
  ChatEncoder(const DatasetSource& source, const ChatModel& model, const Tokenizer& tokenizer,
              const RowLimits& limits);

  // Throws an InputError that starts with `origin` if the row is not JSON.
  EncodedRow encode(std::string_view row_json, const std::string& origin, Tokenizer& tokenizer) const;

 private:
  EncodedRow encode(Conversation& conversation, Tokenizer& tokenizer) const;

  const DatasetSource& source_;
  RowLimits limits_;
  ChatTemplate plain_;
  std::optional<ChatTemplate> for_tools_;
  StopTokens stops_;
};

}  // namespace zrun
