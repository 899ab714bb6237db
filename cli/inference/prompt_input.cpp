#include "cli/inference/prompt_input.h"

#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

// Reads up to the character `end`, which is dropped. Line ends become line feeds, as in a dataset's files.
std::optional<std::string> read_input_until(int end) {
  std::string text;
  int next = 0;
  while ((next = std::getchar()) != EOF && next != end) {
    if (std::ssize(text) == max_prompt_bytes) {
      throw InputError("the prompt is longer than {}; shorten it", format_bytes(max_prompt_bytes));
    }
    if (next == '\n' && text.ends_with('\r')) text.pop_back();
    text += static_cast<char>(next);
  }
  if (std::ferror(stdin) != 0) {
    throw InputError("cannot read standard input: {}", std::generic_category().message(errno));
  }
  if (next == EOF && text.empty()) return std::nullopt;
  require_utf8_prompt(text, "standard input");
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  if (text.ends_with('\r') || text.ends_with('\n')) text.pop_back();
  std::ranges::replace(text, '\r', '\n');
  return text;
}

}  // namespace

bool is_input_a_terminal() { return ::isatty(STDIN_FILENO) != 0; }

std::string read_whole_prompt() {
  std::string text = read_input_until(EOF).value_or("");
  if (trim(text).empty()) {
    throw InputError("there is no prompt; give one with --prompt, or on standard input");
  }
  return text;
}

std::optional<std::string> read_prompt_line() {
  const bool asks = is_input_a_terminal();
  for (;;) {
    if (asks) std::fputs("> ", stderr);
    std::optional<std::string> line = read_input_until('\n');
    if (!line && asks) std::fputs("\n", stderr);
    if (!line || !trim(*line).empty()) return line;
  }
}

// UTF-16 without a byte order mark is valid UTF-8, but for its null bytes.
void require_utf8_prompt(std::string_view text, std::string_view origin) {
  const size_t offset = std::min(find_invalid_utf8(text).value_or(text.size()), text.find('\0'));
  if (offset < text.size()) throw InputError("{} is not UTF-8 text at byte {}; convert it", origin, offset);
}

}  // namespace zrun
