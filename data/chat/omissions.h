#pragma once

#include "data/chat/conversation.h"
#include "data/chat/rendered_chat.h"

namespace zrun {

// Adds a finding for each text that the template left out. A turn that is left out entirely becomes
// untrained, so that the model does not learn to give empty answers.
void find_omissions(Conversation& conversation, const RenderedChat& rendered);

}  // namespace zrun
