#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

#include "data/jinja/trace.h"

namespace zrun::jinja {

struct Program;

// A chat template, rendered as transformers renders it. What Jinja would refuse, what zrun lacks and what
// passes a limit of limits.h is an InputError that starts with "ORIGIN:LINE: ". Copies share one immutable
// tree, and any number of threads may render at once.
class Template {
 public:
  Template(std::string_view source, std::string origin);

  // `variables` is an object. The text is valid UTF-8.
  std::string render(const nlohmann::ordered_json& variables) const { return trace(variables, {}).text; }

  // `traced` views strings inside `variables`, and no two overlap.
  Rendering trace(const nlohmann::ordered_json& variables, std::span<const std::string_view> traced) const;

  bool has_generation_blocks() const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace zrun::jinja
