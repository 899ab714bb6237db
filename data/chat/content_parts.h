#pragma once

#include "data/chat/chat_json.h"
#include "data/finding.h"

// Content that is a list of typed parts.
namespace zrun {

// A tool may return any list or object, and such data is not made of parts.
bool is_made_of_parts(const OrderedJson& content, bool may_be_data);

// Moves the parts of a message's content into its text, reasoning and calls. Returns a message for each
// tool result among them.
std::vector<OrderedJson> split_parts(OrderedJson& fields, Findings& findings, const std::string& origin);

}  // namespace zrun
