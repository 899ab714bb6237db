#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace zrun {

// The columns of an instruction dataset. An empty name means that there is no such column.
struct PromptColumns {
  std::string instruction = "instruction";
  std::string input = "input";
  std::string output = "output";
  std::string system = "system";
};

// How a row's system text, instruction and input become a prompt. The formats are Python format strings.
struct PromptFormat {
  std::string system_format;
  std::string format;
  std::string no_input_format;
  std::string separator = "\n";  // Precedes each exchange of a history but the first.
  // For rows without system text of their own.
  std::string system_prompt = {};
  std::string no_input_system_prompt = {};
  std::string output_prefix = {};
  std::optional<PromptColumns> columns = {};  // By default, Alpaca's columns under their usual names.

  std::string describe() const;  // Every member as text, for the token cache's stamp.
};

// Stanford Alpaca's prompt.
PromptFormat alpaca_format();

// The values of `type` that name a format, as axolotl spells them.
std::vector<std::string_view> instruction_type_names();

// `style` is empty for the type's own. Throws an InputError for a style that the type does not have.
PromptFormat format_of_type(std::string_view type, std::string_view style);

struct Placeholder {
  std::string_view name;
  std::string_view text;
};

// Replaces each {name}, and reads doubled braces as one. Throws an InputError for any other brace.
std::string fill_format(std::string_view format, std::initializer_list<Placeholder> placeholders);

}  // namespace zrun
