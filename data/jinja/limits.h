#pragma once

#include "core/numbers.h"

namespace zrun::jinja {

constexpr int64_t max_source_bytes = 256 * kibi;
constexpr int max_syntax_depth = 48;        // Blocks and brackets inside each other.
constexpr int max_expression_height = 100;  // A chain such as a + b + c grows by one with each operator.
constexpr int max_scope_depth = 16;         // The top and the blocks inside each other, apart from `if`.
constexpr size_t max_arguments = 255;
constexpr int max_macro_depth = 100;
constexpr int max_render_depth = 1000;  // Blocks and expressions in progress, through all macros.
constexpr int max_value_depth = 100;
constexpr int64_t max_range_items = 100'000;  // As in Jinja's sandbox.

// What one render may use. It grows with the variables, so a runaway template is stopped early on a short
// conversation, and a long one still passes where a template looks at every pair of messages.
struct Allowance {
  int64_t base;
  int64_t per_value;
  int64_t per_text_byte;
  int64_t most;
};

constexpr Allowance step_allowance{
    .base = 2'000'000, .per_value = 20'000, .per_text_byte = 32, .most = 1'000'000'000};
constexpr Allowance byte_allowance{
    .base = 8 * mebi, .per_value = 16 * kibi, .per_text_byte = 64, .most = gibi};

}  // namespace zrun::jinja
