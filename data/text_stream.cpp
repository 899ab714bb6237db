#include "data/text_stream.h"

#include <utf8proc.h>

#include "core/text.h"

namespace zrun {
namespace {

constexpr size_t context_bytes = 512;

bool is_letter_or_digit(utf8proc_category_t category) {
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) ||
         category == UTF8PROC_CATEGORY_ND;
}

bool is_word_end(std::string_view text, size_t offset) {
  const auto category_at = [&](size_t start) {
    return utf8proc_category(first_code_point(text.substr(start)).value);
  };
  const utf8proc_category_t next = category_at(offset);
  return is_letter_or_digit(category_at(character_start(text, offset - 1))) && next >= UTF8PROC_CATEGORY_PC;
}

// Tokenizers bring their own patterns and added tokens, so a cut is tried on the text around it.
bool cut_changes_nothing(Tokenizer& tokenizer, std::string_view text, size_t cut) {
  const size_t begin = character_start(text, cut - context_bytes);
  const size_t end = character_start(text, cut + context_bytes);
  std::vector<int32_t> whole;
  std::vector<int32_t> halves;
  tokenizer.encode(text.substr(begin, end - begin), whole);
  tokenizer.encode(text.substr(begin, cut - begin), halves);
  tokenizer.encode(text.substr(cut, end - cut), halves);
  return whole == halves;
}

// A late place, after `searched`, where the text can be cut without changing its ids.
std::optional<size_t> find_cut(Tokenizer& tokenizer, std::string_view text, size_t searched) {
  constexpr int most_tries = 256;
  if (text.size() <= 2 * context_bytes) return std::nullopt;
  int tries = 0;
  for (size_t cut = character_start(text, text.size() - context_bytes);
       cut > std::max(searched, context_bytes) && tries < most_tries; cut = character_start(text, cut - 1)) {
    if (!is_word_end(text, cut)) continue;
    if (cut_changes_nothing(tokenizer, text, cut)) return cut;
    ++tries;
  }
  return std::nullopt;
}

}  // namespace

void encode_text_file(TextFile& file, Tokenizer& tokenizer,
                      const std::function<void(std::span<const int32_t>)>& sink) {
  std::string pending;
  std::vector<int32_t> ids;
  const auto flush = [&](size_t bytes) {
    ids.clear();
    tokenizer.encode(std::string_view(pending).substr(0, bytes), ids);
    pending.erase(0, bytes);
    sink(ids);
  };
  for (size_t searched = 0; file.append_block(pending); searched = pending.size()) {
    if (const std::optional<size_t> cut = find_cut(tokenizer, pending, searched)) flush(*cut);
    if (std::ssize(pending) > max_text_bytes) {
      throw InputError(
          "{} has more than {} of text without a break between words; split it into several files",
          file.path().string(), format_bytes(max_text_bytes));
    }
  }
  flush(pending.size());
}

}  // namespace zrun
