#pragma once

#include <fmt/format.h>

#include <functional>
#include <string>
#include <utility>

namespace zrun {

// A note tells of a choice that zrun made. A warning tells of something that the user may have to fix.
enum class Level { info, note, warning };

// One line for the user. Whoever filters messages looks at the level, never at the words.
struct Message {
  // NOLINTBEGIN(google-explicit-constructor): plain text is a message of the lowest level.
  Message(std::string words, Level its_level = Level::info) : text(std::move(words)), level(its_level) {}
  Message(const char* words) : text(words) {}
  // NOLINTEND(google-explicit-constructor)

  // As it is printed, with its level in front.
  std::string line() const {
    if (level == Level::info) return text;
    return (level == Level::note ? "note: " : "warning: ") + text;
  }

  std::string text;
  Level level = Level::info;
};

template <class... Args>
Message note(fmt::format_string<Args...> format, Args&&... args) {
  return {fmt::format(format, std::forward<Args>(args)...), Level::note};
}

template <class... Args>
Message warning(fmt::format_string<Args...> format, Args&&... args) {
  return {fmt::format(format, std::forward<Args>(args)...), Level::warning};
}

// Receives messages for the user. Libraries never print.
using Notify = std::function<void(const Message&)>;

// Receives a line of a command's result, which goes to standard output.
using PrintLine = std::function<void(const std::string&)>;

}  // namespace zrun
