#pragma once

#include <functional>

#include "core/json.h"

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

}  // namespace zrun
