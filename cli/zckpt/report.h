#pragma once

#include "core/json.h"
#include "core/text.h"

// What zckpt does with checkpoints. Memory does not grow with the size of a tensor or a file.
namespace zrun::tools {

// A command's answer, for people and for scripts.
struct Report {
  std::string text;  // Printable.
  OrderedJson json;
  bool passed = true;
};

struct Observer {
  Notify notify = [](const Message& /*message*/) {};
  // Never called by two threads at once. It may throw to stop the work.
  std::function<void(std::string_view activity, int64_t done_bytes, int64_t total_bytes)> progress =
      [](std::string_view, int64_t, int64_t) {};
};

}  // namespace zrun::tools
