#pragma once

#include <optional>
#include <string>

#include "core/numbers.h"

// Reads prompts from standard input. Each function throws an InputError for text that is too long or not
// UTF-8.
namespace zrun {

constexpr int64_t max_prompt_bytes = 2 * mebi;

bool is_input_a_terminal();

// All of the input, without its last line end.
std::string read_whole_prompt();

// The next line that is not blank, or nothing at the end of the input. On a terminal, it asks for the line.
std::optional<std::string> read_prompt_line();

void require_utf8_prompt(std::string_view text, std::string_view origin);

}  // namespace zrun
