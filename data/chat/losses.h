#pragma once

#include "data/chat/conversation.h"
#include "data/chat/rendered_chat.h"

namespace zrun {

// Adds what the template left out to the conversation's findings. A turn of which nothing is left becomes
// untrained, so that a loss which the user allows does not teach the model to say nothing.
void find_losses(Conversation& conversation, const RenderedChat& rendered);

}  // namespace zrun
