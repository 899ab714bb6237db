#pragma once

#include "data/chat/rendered_chat.h"
#include "data/finding.h"
#include "data/source.h"

namespace zrun {

struct Turn {
  std::string given_role;
  bool is_answer = false;
  bool is_trained = false;
  bool has_null_content = false;
};

// A row of chat data in the form that its template expects.
struct Conversation {
  const ChatTemplate* chat_template = nullptr;
  OrderedJson variables;    // The template's variables, including the row's messages and tools.
  std::vector<Turn> turns;  // One for each message.
  Findings findings;
};

// A row with tools uses the template `for_tools`. Throws an InputError that starts with `origin`.
Conversation read_conversation(OrderedJson columns, const std::string& origin, const DatasetSource& source,
                               const ChatTemplate& plain, const ChatTemplate& for_tools);

// Adds a finding for each text that the template left out. A turn that is left out entirely becomes
// untrained, so that the model does not learn to give empty answers.
void find_omissions(Conversation& conversation, const RenderedChat& rendered);

}  // namespace zrun
