#include "data/pre_tokenizer.h"

#include <utf8proc.h>

#include <cstdlib>

namespace zrun {
namespace {

// The pattern of GPT-2, which `use_regex` stands for.
constexpr std::string_view byte_level_pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

constexpr size_t max_steps = 32;

}  // namespace

void for_each_step(const JsonFields& component, std::string_view list_key,
                   const std::function<void(const JsonFields&)>& visit) {
  if (component.text("type") != "Sequence") {
    visit(component);
    return;
  }
  for (const Json& step : component.array(list_key)) {
    for_each_step({step, component.origin()}, list_key, visit);
  }
}

Normalizer::Normalizer(const JsonFields& tokenizer) {
  if (!tokenizer.has("normalizer")) return;
  for_each_step(tokenizer.object("normalizer"), "normalizers", [&](const JsonFields& step) {
    const std::string type = step.text("type");
    if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD") {
      step.refuse_unsupported("type", "zrun has NFC, NFD, NFKC and NFKD; use a pre-tokenized dataset");
    }
    forms_.push_back(UTF8PROC_STABLE | (type.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                     (type[2] == 'K' ? UTF8PROC_COMPAT : 0));
  });
}

std::string Normalizer::normalize(std::string_view text) const {
  std::string result(text);
  if (std::ranges::all_of(text, [](char letter) { return static_cast<unsigned char>(letter) < 0x80U; })) {
    return result;
  }
  for (const int form : forms_) {
    utf8proc_uint8_t* mapped = nullptr;
    const auto length = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(result.data()),
                                     std::ssize(result), &mapped, static_cast<utf8proc_option_t>(form));
    const std::unique_ptr<void, void (*)(void*)> owner(mapped, std::free);
    if (length < 0) throw InputError("cannot normalize the text: {}", utf8proc_errmsg(length));
    result.assign(reinterpret_cast<const char*>(mapped), length);
  }
  return result;
}

PreTokenizer::PreTokenizer(const JsonFields& tokenizer) {
  bool byte_level = false;
  if (tokenizer.has("pre_tokenizer")) {
    for_each_step(tokenizer.object("pre_tokenizer"), "pretokenizers", [&](const JsonFields& step) {
      if (byte_level) step.refuse_unsupported("type", "no step may follow ByteLevel");
      if (steps_.size() == max_steps) throw InputError("{}: more than {} steps", step.origin(), max_steps);
      steps_.push_back(parse_step(step));
      byte_level = step.text("type") == "ByteLevel";
    });
  }
  if (!byte_level) {
    tokenizer.refuse_unsupported("pre_tokenizer", "zrun has byte-level BPE; use a pre-tokenized dataset");
  }
}

PreTokenizer::Step PreTokenizer::parse_step(const JsonFields& fields) {
  const std::string type = fields.text("type");
  if (type == "ByteLevel") {
    Step step{.add_prefix_space = fields.flag_or("add_prefix_space", true)};
    if (fields.flag_or("use_regex", true)) {
      step.regex.emplace(byte_level_pattern, Regex::Syntax::pattern, fields.origin());
    }
    return step;
  }
  if (type == "Digits") {
    return {.regex = Regex(R"(\p{N})", Regex::Syntax::pattern, fields.origin()),
            .matches = fields.flag_or("individual_digits", false) ? Matches::isolated : Matches::contiguous};
  }
  if (type != "Split") {
    fields.refuse_unsupported("type", "zrun has ByteLevel, Split and Digits; use a pre-tokenized dataset");
  }
  const JsonFields pattern = fields.object("pattern");
  Step step{.regex = pattern.has("Regex")
                         ? Regex(pattern.text("Regex"), Regex::Syntax::pattern, fields.origin())
                         : Regex(pattern.text("String"), Regex::Syntax::literal, fields.origin()),
            .invert = fields.flag_or("invert", false)};
  if (const std::string behavior = fields.text("behavior"); behavior == "Removed") {
    step.matches = Matches::removed;
  } else if (behavior == "Contiguous") {
    step.matches = Matches::contiguous;
  } else if (behavior != "Isolated") {
    fields.refuse_unsupported("behavior",
                              "zrun has Isolated, Removed and Contiguous; use a pre-tokenized dataset");
  }
  return step;
}

void PreTokenizer::split_from(size_t step_index, std::string_view text, const WordSink& sink) const {
  if (text.empty()) return;
  if (step_index == steps_.size()) {
    sink(text);
    return;
  }
  const Step& step = steps_[step_index];
  std::string prefixed;
  if (step.add_prefix_space && text[0] != ' ') {
    prefixed = " " + std::string(text);
    text = prefixed;
  }
  if (!step.regex) {
    split_from(step_index + 1, text, sink);
    return;
  }

  const auto pass_on = [&](Range piece, bool is_match) {
    if (step.matches == Matches::removed && is_match != step.invert) return;
    split_from(step_index + 1, text.substr(piece.begin, piece.size()), sink);
  };
  Range held;  // The last match, which the next may extend.
  while (const std::optional<Range> match = step.regex->find(text, held.end)) {
    if (step.matches == Matches::contiguous && match->begin == held.end) {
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

}  // namespace zrun
