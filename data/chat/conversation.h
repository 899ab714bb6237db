#pragma once

#include "core/json.h"
#include "data/source.h"

namespace zrun {

// A row of chat data in the form that templates expect.
struct Conversation {
  // Throws an InputError that starts with `origin`.
  static Conversation read(std::string_view row_json, const DatasetSource& source, const std::string& origin);

  OrderedJson messages = OrderedJson::array();  // Each has a `role` that is a string.
  OrderedJson tools;                            // Null for none.
  std::vector<bool> trained;                    // By message.
  int64_t flagged = 0;
};

}  // namespace zrun
