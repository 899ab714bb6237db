#pragma once

#include <string>
#include <variant>
#include <vector>

#include "data/tokenizer/tokenizer_step.h"

namespace zrun {

// The `normalizer` of a tokenizer.json.
class Normalizer {
 public:
  explicit Normalizer(const JsonFields& tokenizer);

  bool empty() const { return steps_.empty(); }
  std::string normalize(std::string_view text, PieceStart start) const;

 private:
  struct UnicodeForm {
    int options;  // utf8proc's options.
  };
  struct Prepend {
    std::string text;
  };
  struct Replace {
    std::string pattern;
    std::string content;
  };
  using Step = std::variant<UnicodeForm, Prepend, Replace>;

  static Step parse_step(const JsonFields& fields);

  std::vector<Step> steps_;
};

}  // namespace zrun
