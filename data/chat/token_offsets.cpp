#include "data/chat/token_offsets.h"

#include "core/text.h"

namespace zrun {

TokenOffsets::TokenOffsets(std::string_view text, std::span<const int32_t> tokens, Tokenizer& tokenizer)
    : text_(text), tokenizer_(tokenizer) {
  token_ends_.reserve(tokens.size());
  size_t end = 0;
  for (const int32_t token : tokens) {
    const std::string_view spelling = tokenizer.spelling(token);
    is_spelled_verbatim_ = is_spelled_verbatim_ && text.substr(end).starts_with(spelling);
    end += spelling.size();
    token_ends_.push_back(static_cast<int64_t>(end));
  }
  is_spelled_verbatim_ = is_spelled_verbatim_ && end == text.size();
}

int64_t TokenOffsets::spelled_size(Range bytes) {
  std::vector<int32_t> tokens;
  tokenizer_.encode(text_.substr(bytes.begin, bytes.size()), tokens);
  int64_t size = 0;
  for (const int32_t token : tokens) size += std::ssize(tokenizer_.spelling(token));
  return size;
}

// How a text is cut into tokens does not change what they spell. So the distance from a known offset is the
// difference of two spellings, which start a little earlier so that their first letters cancel out.
int64_t TokenOffsets::spelled_offset(int64_t offset) {
  constexpr int64_t context_bytes = 128;
  if (is_spelled_verbatim_) return offset;
  const auto [known, known_spelled] = *std::prev(known_offsets_.upper_bound(offset));
  if (known == offset) return known_spelled;
  const auto start =
      static_cast<int64_t>(character_start(text_, std::max<int64_t>(known - context_bytes, 0)));
  return known_offsets_[offset] =
             known_spelled + spelled_size({start, offset}) - spelled_size({start, known});
}

int64_t TokenOffsets::token_at(int64_t offset) {
  return std::ranges::upper_bound(token_ends_, spelled_offset(offset)) - token_ends_.begin();
}

int64_t TokenOffsets::tokens_before(int64_t offset) {
  const int64_t spelled = spelled_offset(offset);
  if (spelled <= 0) return 0;
  return std::min(std::ranges::lower_bound(token_ends_, spelled) - token_ends_.begin() + 1,
                  std::ssize(token_ends_));
}

Range TokenOffsets::tokens_of(Range bytes) {
  const int64_t first = token_at(bytes.begin);
  return {first, bytes.empty() ? first : std::max(first, tokens_before(bytes.end))};
}

}  // namespace zrun
