#pragma once

#include "data/chat/message.h"

// Puts messages and tools into the forms that a template needs. A form that it understands is left as it is.
namespace zrun {

void fit_messages(std::vector<ChatMessage>& messages, const Conventions& conventions,
                  const std::string& origin);
void fit_tools(OrderedJson& tools, const Conventions& conventions, const std::string& origin);

}  // namespace zrun
