#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "data/tokenizer/regex.h"
#include "data/tokenizer/tokenizer_step.h"

namespace zrun {

// The `pre_tokenizer` of a tokenizer.json: it cuts text into words, which no token crosses.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  PreTokenizer(const JsonFields& tokenizer, bool follows_normalizer);

  bool is_byte_level() const { return byte_level_; }

  void split(std::string_view text, PieceStart start, const WordSink& sink) const {
    split_from(0, text, start, sink);
  }

 private:
  enum class Matches { isolated, removed, contiguous };
  struct Split {
    std::optional<Regex> regex;
    Matches matches = Matches::isolated;
    bool invert = false;
    bool add_prefix_space = false;
  };

  enum class Prepends { always, first, never };
  struct Metaspace {
    std::string replacement;
    Prepends prepends = Prepends::always;
    bool splits = true;
  };

  static Split parse_split(const JsonFields& fields);
  static Metaspace parse_metaspace(const JsonFields& fields, bool follows_normalizer);

  void split_from(size_t step, std::string_view text, PieceStart start, const WordSink& sink) const;
  void apply(const Split& split, size_t next_step, std::string_view text, PieceStart start,
             const WordSink& sink) const;
  void apply(const Metaspace& metaspace, size_t next_step, std::string_view text, PieceStart start,
             const WordSink& sink) const;

  std::vector<std::variant<Split, Metaspace>> steps_;
  bool byte_level_ = false;
};

}  // namespace zrun
