#pragma once

#include <functional>
#include <string>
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
  // Changes `text` in place. It may stop early once the text is longer than `limit_bytes`.
  using Step = std::function<void(std::string& text, PieceStart start, size_t limit_bytes)>;

  static Step parse_step(const JsonFields& fields);

  std::vector<Step> steps_;
};

}  // namespace zrun
