// The input is a tokenizer.json, and then, after a NUL byte, a text for it.

#include "data/tokenizer/tokenizer.h"

#include "test/fuzz/harness.h"

namespace zrun::fuzz {
namespace {

void encode(std::string_view json, std::string_view text) {
  Tokenizer tokenizer(TokenizerFiles{"input", std::string(json), 0U});
  std::vector<int32_t> ids;
  tokenizer.encode(text, ids);
  std::vector<int32_t> remembered;
  tokenizer.encode(text, remembered);
  expect(ids == remembered, "the same ids from remembered runs");
  for (const int32_t id : ids) {
    expect(id >= 0 && id <= max_token_id, "an id in range");
    tokenizer.spelling(id);
  }
  tokenizer.find_token(text);

  if (text.empty()) return;
  std::string side;
  while (side.size() < tokenizer.cut_context_bytes()) side += text;
  tokenizer.can_cut(side + side, side.size());
}

}  // namespace

void try_input(std::string_view input) {
  // A pattern can take a power of the text's length, whichever library runs it.
  constexpr size_t longest_text_bytes = 256;
  const std::string_view json = input.substr(0, input.find('\0'));
  std::string_view text = input.substr(std::min(json.size() + 1, input.size()), longest_text_bytes);
  text = text.substr(0, find_invalid_utf8(text).value_or(text.size()));
  is_accepted([&] { encode(json, text); });
}

}  // namespace zrun::fuzz
