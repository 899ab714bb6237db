#include "data/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "core/text.h"

namespace zrun {
namespace {

// NFKD alone makes a text up to 11 times as long. Chained steps could multiply it without end.
constexpr size_t most_normalized_growth = 16;
constexpr size_t spare_normalized_bytes = 256;
// A search for a pattern takes up to this many comparisons at each byte.
constexpr size_t longest_replaced_bytes = 256;

bool is_ascii_byte(char byte) { return static_cast<unsigned char>(byte) < 0x80U; }

// utf8proc_map would do, but it takes quadratic time to order a long run of marks.
void append_normal_form(std::string_view text, utf8proc_option_t options, std::vector<int32_t>& characters,
                        std::string& result) {
  characters.clear();
  while (!text.empty()) {
    const CodePoint character = first_code_point(text);
    std::array<int32_t, 32> parts;  // Unicode's longest decomposition has 18.
    const auto count = utf8proc_decompose_char(character.value, parts.data(), parts.size(), options, nullptr);
    expect(count >= 0 && count <= std::ssize(parts), "valid UTF-8 to normalize");
    characters.insert(characters.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.bytes);
  }

  const auto mark_class = [](int32_t character) { return utf8proc_get_property(character)->combining_class; };
  for (auto first = characters.begin(); first != characters.end();) {
    const auto last = std::find_if_not(first + 1, characters.end(), mark_class);
    if (!std::ranges::is_sorted(first, last, {}, mark_class)) {
      std::ranges::stable_sort(first, last, {}, mark_class);
    }
    first = last;
  }

  characters.push_back(0);  // The UTF-8 is written in place, and ends with a NUL.
  const auto bytes = utf8proc_reencode(characters.data(), std::ssize(characters) - 1, options);
  expect(bytes >= 0, "characters that can be encoded");
  result.append(reinterpret_cast<const char*>(characters.data()), bytes);
}

// ASCII stays as it is, except that its last letter may take the marks that follow.
std::string to_normal_form(std::string_view text, utf8proc_option_t options) {
  std::string result;
  std::vector<int32_t> characters;
  for (auto done = text.begin(); done != text.end();) {
    const auto other = std::find_if_not(done, text.end(), is_ascii_byte);
    const auto first = other == done ? other : other - 1;
    result.append(done, first);
    done = std::find_if(other, text.end(), is_ascii_byte);
    append_normal_form({first, done}, options, characters, result);
  }
  return result;
}

}  // namespace

Normalizer::Normalizer(const JsonFields& tokenizer) {
  for (const JsonFields& step : steps_of(tokenizer, "normalizer", "normalizers")) {
    steps_.push_back(parse_step(step));
  }
}

Normalizer::Step Normalizer::parse_step(const JsonFields& fields) {
  const std::string type = fields.text("type");
  if (type == "Prepend") {
    return [prefix = fields.text("prepend")](std::string& text, PieceStart start, size_t) {
      if (!text.empty() && start != PieceStart::cut) text.insert(0, prefix);
    };
  }
  if (type == "Replace") {
    const std::string pattern = fields.object("pattern").text_or("String", "");
    if (pattern.empty() || pattern.size() > longest_replaced_bytes) {
      fields.refuse_unsupported(
          "pattern", fmt::format("zrun replaces a String of 1 to {} bytes; use a pre-tokenized dataset",
                                 longest_replaced_bytes));
    }
    return [pattern, content = fields.text("content")](std::string& text, PieceStart, size_t limit_bytes) {
      text = replace_all(text, pattern, content, limit_bytes);
    };
  }
  if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD") {
    fields.refuse_unsupported(
        "type", "zrun supports NFC, NFD, NFKC, NFKD, Prepend and Replace; use a pre-tokenized dataset");
  }
  const auto options = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | (type.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (type[2] == 'K' ? UTF8PROC_COMPAT : 0));
  return [options](std::string& text, PieceStart, size_t) { text = to_normal_form(text, options); };
}

std::string Normalizer::normalize(std::string_view text, PieceStart start) const {
  const size_t limit_bytes = (most_normalized_growth * text.size()) + spare_normalized_bytes;
  std::string result(text);
  for (const Step& step : steps_) {
    step(result, start, limit_bytes);
    if (result.size() > limit_bytes) {
      throw InputError(
          "the tokenizer's normalizer makes {} more than {} times as long; use a pre-tokenized dataset",
          in_quotes(text), most_normalized_growth);
    }
  }
  return result;
}

}  // namespace zrun
