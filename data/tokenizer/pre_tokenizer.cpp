#include "data/tokenizer/pre_tokenizer.h"

#include <utility>

namespace zrun {
namespace {

// The pattern of GPT-2, which `use_regex` stands for.
constexpr std::string_view byte_level_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace

PreTokenizer::PreTokenizer(const JsonFields& tokenizer, bool follows_normalizer) {
  bool has_metaspace = false;
  for (const JsonFields& step : steps_of(tokenizer, "pre_tokenizer", "pretokenizers")) {
    if (byte_level_) step.refuse_unsupported("type", "no step may follow ByteLevel");
    byte_level_ = step.text("type") == "ByteLevel";
    if (step.text("type") != "Metaspace") {
      steps_.emplace_back(parse_split(step));
      continue;
    }
    // Each could double the text.
    if (std::exchange(has_metaspace, true)) step.refuse_unsupported("type", "it may be given only once");
    steps_.emplace_back(parse_metaspace(step, follows_normalizer));
  }
}

PreTokenizer::Split PreTokenizer::parse_split(const JsonFields& fields) {
  const std::string type = fields.text("type");
  if (type == "ByteLevel") {
    Split split{.add_prefix_space = fields.flag_or("add_prefix_space", true)};
    if (fields.flag_or("use_regex", true)) {
      split.regex.emplace(byte_level_pattern, Regex::Syntax::pattern, fields.origin());
    }
    return split;
  }
  if (type == "Digits") {
    return {.regex = Regex(R"(\p{N})", Regex::Syntax::pattern, fields.origin()),
            .matches = fields.flag_or("individual_digits", false) ? Matches::isolated : Matches::contiguous};
  }
  if (type != "Split") {
    fields.refuse_unsupported(
        "type", "zrun supports ByteLevel, Metaspace, Split and Digits; use a pre-tokenized dataset");
  }
  const JsonFields pattern = fields.object("pattern");
  Split split{.regex = pattern.has("Regex")
                           ? Regex(pattern.text("Regex"), Regex::Syntax::pattern, fields.origin())
                           : Regex(pattern.text("String"), Regex::Syntax::literal, fields.origin()),
              .invert = fields.flag_or("invert", false)};
  if (const std::string behavior = fields.text("behavior"); behavior == "Removed") {
    split.matches = Matches::removed;
  } else if (behavior == "Contiguous") {
    split.matches = Matches::contiguous;
  } else if (behavior != "Isolated") {
    fields.refuse_unsupported("behavior",
                              "zrun supports Isolated, Removed and Contiguous; use a pre-tokenized dataset");
  }
  return split;
}

PreTokenizer::Metaspace PreTokenizer::parse_metaspace(const JsonFields& fields, bool follows_normalizer) {
  Metaspace metaspace{.replacement = one_character(fields, "replacement"),
                      .splits = fields.flag_or("split", true)};
  const std::string scheme = fields.text_or("prepend_scheme", "always");
  if (scheme == "first") {
    // Which piece counts as first then depends on how the library maps normalized text back to the original.
    if (follows_normalizer) {
      fields.refuse_unsupported("prepend_scheme",
                                "zrun supports it only without a normalizer; use a pre-tokenized dataset");
    }
    metaspace.prepends = Prepends::first;
  } else if (scheme == "never") {
    metaspace.prepends = Prepends::never;
  } else if (scheme != "always") {
    fields.reject("prepend_scheme", "always, first or never");
  }
  if (!fields.flag_or("add_prefix_space", true) && scheme != "never") {
    fields.reject("prepend_scheme", "never, since add_prefix_space is false");
  }
  return metaspace;
}

void PreTokenizer::split_from(size_t step, std::string_view text, PieceStart start,
                              const WordSink& sink) const {
  if (text.empty()) return;
  if (step == steps_.size()) {
    sink(text);
    return;
  }
  std::visit([&](const auto& kind) { apply(kind, step + 1, text, start, sink); }, steps_[step]);
}

void PreTokenizer::apply(const Split& split, size_t next_step, std::string_view text, PieceStart start,
                         const WordSink& sink) const {
  std::string prefixed;
  if (split.add_prefix_space && text[0] != ' ') {
    prefixed = " " + std::string(text);
    text = prefixed;
  }
  if (!split.regex) {
    split_from(next_step, text, start, sink);
    return;
  }

  const auto pass_on = [&](Range piece, bool is_match) {
    if (split.matches == Matches::removed && is_match != split.invert) return;
    split_from(next_step, text.substr(piece.begin, piece.size()),
               piece.begin == 0 ? start : PieceStart::inside, sink);
  };
  Range held;  // The last match, which the next may extend.
  while (const std::optional<Range> match = split.regex->find(text, held.end)) {
    if (split.matches == Matches::contiguous && match->begin == held.end) {
      held.end = match->end;
      continue;
    }
    pass_on(held, true);
    pass_on({held.end, match->begin}, false);
    held = *match;
  }
  pass_on(held, true);
  pass_on({held.end, std::ssize(text)}, false);
}

void PreTokenizer::apply(const Metaspace& metaspace, size_t next_step, std::string_view text,
                         PieceStart start, const WordSink& sink) const {
  const std::string& space = metaspace.replacement;
  const bool prepends = (metaspace.prepends == Prepends::always && start != PieceStart::cut) ||
                        (metaspace.prepends == Prepends::first && start == PieceStart::text);
  std::string replaced = prepends && text[0] != ' ' && !text.starts_with(space) ? space : "";
  replaced += replace_all(text, " ", space);
  for (std::string_view rest = replaced; !rest.empty();) {
    const std::string_view word = metaspace.splits ? rest.substr(0, rest.find(space, 1)) : rest;
    split_from(next_step, word, PieceStart::inside, sink);
    rest.remove_prefix(word.size());
  }
}

}  // namespace zrun
