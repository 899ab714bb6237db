#include "data/text_stream.h"

#include <utf8proc.h>

#include "core/text.h"

namespace zrun {
namespace {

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

// Finds an offset near the end, after `searched`, where splitting the text does not change its tokens.
std::optional<size_t> find_cut(Tokenizer& tokenizer, std::string_view text, size_t searched) {
  constexpr int most_tries = 256;
  const size_t context_bytes = tokenizer.cut_context_bytes();
  if (text.size() <= 2 * context_bytes) return std::nullopt;
  int tries = 0;
  for (size_t cut = character_start(text, text.size() - context_bytes);
       cut > std::max(searched, context_bytes) && tries < most_tries; cut = character_start(text, cut - 1)) {
    if (!is_word_end(text, cut)) continue;
    if (tokenizer.can_cut(text, cut)) return cut;
    ++tries;
  }
  return std::nullopt;
}

}  // namespace

void encode_text_file(TextFile& file, TokenizerPool& pool,
                      const std::function<void(std::span<const int32_t>)>& sink) {
  const size_t batch_bytes = std::min<size_t>(pool.size() * mebi, max_text_bytes);
  std::string pending;
  std::vector<size_t> cuts{0};  // Offsets in `pending`. The parts are tokenized once they fill a batch.
  bool at_start = true;
  const auto flush = [&] {
    std::vector<std::vector<int32_t>> parts(cuts.size() - 1);
    pool.for_each(parts.size(), [&](Tokenizer& tokenizer, size_t index) {
      const auto text = std::string_view(pending).substr(cuts[index], cuts[index + 1] - cuts[index]);
      std::vector<int32_t> ids;  // A local vector, because threads would share a cache line in the output.
      if (at_start && index == 0) {
        tokenizer.encode(text, ids);
      } else {
        tokenizer.encode_after_cut(text, ids);
      }
      parts[index] = std::move(ids);
    });
    for (const std::vector<int32_t>& ids : parts) sink(ids);
    pending.erase(0, cuts.back());
    cuts = {0};
    at_start = false;
  };
  for (size_t searched = 0; file.append_block(pending); searched = pending.size() - cuts.back()) {
    const std::string_view uncut = std::string_view(pending).substr(cuts.back());
    if (const std::optional<size_t> cut = find_cut(pool.front(), uncut, searched)) {
      cuts.push_back(cuts.back() + *cut);
    }
    if (pending.size() - cuts.back() > max_text_bytes) {
      throw InputError(
          "{} has more than {} of text without a break between words; split it into several files",
          file.path().string(), format_bytes(max_text_bytes));
    }
    if (cuts.back() >= batch_bytes) flush();
  }
  cuts.push_back(pending.size());
  flush();
}

}  // namespace zrun
