#pragma once

#include "core/message.h"
#include "core/progress_display.h"

namespace zrun {

// Where long work reports to the user: messages go to `notify`, and progress to the bars.
struct Feedback {
  // For a program. Messages are printed above the bars.
  explicit Feedback(Console console)
      : progress(std::move(console)),
        notify([this](const Message& message) { progress.print_above(message.line()); }) {}
  // For the library, which has no terminal. Progress arrives as an occasional message.
  explicit Feedback(const Notify& receiver)
      : progress({.write = [receiver](std::string_view text) { receiver(std::string(trim(text))); }}),
        notify(receiver) {}
  Feedback(const Feedback&) = delete;
  Feedback& operator=(const Feedback&) = delete;

  ProgressDisplay progress;
  Notify notify;
};

}  // namespace zrun
