#pragma once

#include <functional>

#include "core/json.h"
#include "core/text.h"

namespace zrun {

// Where a piece of text begins, which decides whether a step puts a space before it.
enum class PieceStart { text, inside, cut };

// The steps of a component of a tokenizer.json: the component, or those in it if it is a Sequence.
inline std::vector<JsonFields> steps_of(const JsonFields& tokenizer, std::string_view component,
                                        std::string_view list_key) {
  constexpr size_t most_steps = 32;
  std::vector<JsonFields> steps;
  const std::function<void(const JsonFields&)> collect = [&](const JsonFields& step) {
    if (step.text("type") == "Sequence") {
      for (const Json& inner : step.array(list_key)) collect({inner, step.origin()});
      return;
    }
    if (steps.size() == most_steps) throw InputError("{}: more than {} steps", step.origin(), most_steps);
    steps.push_back(step);
  };
  if (tokenizer.has(component)) collect(tokenizer.object(component));
  return steps;
}

inline std::string one_character(const JsonFields& step, std::string_view key) {
  std::string text = step.text(key);
  if (text.empty() || first_code_point(text).bytes != text.size()) step.reject(key, "one character");
  return text;
}

// Stops early once the result is longer than `limit_bytes`.
inline std::string replace_all(std::string_view text, std::string_view pattern, std::string_view content,
                               size_t limit_bytes = SIZE_MAX) {
  std::string result;
  for (size_t found = text.find(pattern); found != std::string_view::npos && result.size() <= limit_bytes;
       found = text.find(pattern)) {
    result.append(text.substr(0, found)).append(content);
    text.remove_prefix(found + pattern.size());
  }
  result += text;
  return result;
}

}  // namespace zrun
