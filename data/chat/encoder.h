#pragma once

#include "data/chat/conversation.h"
#include "data/chat/templates.h"
#include "data/jinja/template.h"
#include "data/sample.h"
#include "data/tokenizer/tokenizer.h"

namespace zrun {

// Renders and tokenizes a dataset's conversations, and finds the tokens to train. For any number of threads.
class ChatEncoder {
 public:
  ChatEncoder(const DatasetSource& source, const TokenizerTemplates& templates, const Tokenizer& tokenizer,
              const RowLimits& limits);

  EncodedRow encode(const Conversation& conversation, Tokenizer& tokenizer) const;

 private:
  struct Terminator {
    std::vector<int32_t> ids;
    TrainedEnds trained;
  };

  std::vector<int32_t> render(OrderedJson messages, size_t chat_size, const OrderedJson& tools,
                              Tokenizer& tokenizer) const;
  bool leaves_out_calls(const Conversation& conversation, std::span<const int32_t> tokens,
                        Tokenizer& tokenizer) const;
  void label_terminators(const Conversation& conversation, std::span<const Range> contents,
                         EncodedRow& row) const;

  RowLimits limits_;
  jinja::Template plain_;
  std::optional<jinja::Template> for_tools_;
  OrderedJson variables_;
  std::vector<Terminator> terminators_;
};

}  // namespace zrun
