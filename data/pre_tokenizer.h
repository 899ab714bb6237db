#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/json.h"
#include "data/regex.h"

namespace zrun {

// Calls visit(step) on a component of a tokenizer.json, or on each step in it if it is a Sequence.
void for_each_step(const JsonFields& component, std::string_view list_key,
                   const std::function<void(const JsonFields&)>& visit);

// The `normalizer` of a tokenizer.json: Unicode normal forms.
class Normalizer {
 public:
  explicit Normalizer(const JsonFields& tokenizer);
  std::string normalize(std::string_view text) const;

 private:
  std::vector<int> forms_;
};

// The `pre_tokenizer` of a tokenizer.json: it cuts text into words, which no token crosses.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const JsonFields& tokenizer);
  void split(std::string_view text, const WordSink& sink) const { split_from(0, text, sink); }

 private:
  enum class Matches { isolated, removed, contiguous };
  struct Step {
    std::optional<Regex> regex;
    Matches matches = Matches::isolated;
    bool invert = false;
    bool add_prefix_space = false;
  };

  static Step parse_step(const JsonFields& fields);
  void split_from(size_t step_index, std::string_view text, const WordSink& sink) const;

  std::vector<Step> steps_;
};

}  // namespace zrun
