// The input is a template, which is rendered with one small conversation.

#include "data/jinja/template.h"

#include "core/json.h"
#include "core/text.h"
#include "test/fuzz/harness.h"

namespace zrun::fuzz {

void try_input(std::string_view input) {
  static const OrderedJson variables = OrderedJson::parse(R"({
    "messages": [
      {"role": "system", "content": " Héllo 😀\n"},
      {"role": "user", "content": "a,b"},
      {"role": "assistant", "content": "<think>c</think>d",
       "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1, -2.5, null, true]}}}]}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}],
    "add_generation_prompt": true, "bos_token": "<s>", "eos_token": "</s>",
    "s": " Héllo, wörld\n", "n": 3, "x": -2.5, "z": null, "l": [3, 1, 2], "w": ["b", "A", ""],
    "d": {"b": 1, "A": [true]}, "m": [{"role": "user", "k": 2}, {"role": "tool"}]})");
  try {
    expect(!find_invalid_utf8(jinja::Template(input, "input").render(variables)), "text that is UTF-8");
  } catch (const InputError& error) {
    const std::string_view message = error.what();
    expect(message.starts_with("input:") && !message.starts_with("input:0"), "an error with its line");
    expect(printable_line(message) == message, "a printable error");
  }
}

}  // namespace zrun::fuzz
