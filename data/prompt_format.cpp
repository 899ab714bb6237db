#include "data/prompt_format.h"

#include <fmt/ranges.h>

#include <array>

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

// Models that were trained on these prompts expect them to the letter, irregular spacing included.
PromptFormat format_of_style(std::string_view style) {
  if (style == "chat") {
    return {"SYSTEM: {system}\n",
            "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"};
  }
  if (style == "chatml") {
    return {"<|im_start|>system\n{system}<|im_end|>\n",
            "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
            "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n"};
  }
  if (style == "phi") {
    return {"<|system|>\n{system}<|end|>\n", "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
            "<|user|>\n{instruction}<|end|>\n<|assistant|>\n"};
  }
  if (style == "orca") return {"### System:\n{system}\n", "", "### Human:\n{instruction}\n### Assistant:\n"};
  if (style == "tldr") {
    return {"", "", "USER: Summarize the following article as a TL;DR.\n{instruction}\nASSISTANT:"};
  }
  return {"{system}\n\n", "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
          "### Instruction:\n{instruction}\n\n### Response:\n", "\n\n"};
}

// The system text of a row that has none.
enum class Preamble { none, alpaca, concise };

struct InstructionType {
  std::string_view name;
  std::string_view style;
  Preamble preamble;
  std::array<std::string_view, 4> columns = {};  // In the order of PromptColumns. Empty for Alpaca's.
  std::string_view output_prefix = {};
};

constexpr std::array<std::string_view, 4> orca_columns{"question", "", "response", "system_prompt"};

constexpr auto instruction_types = std::to_array<InstructionType>({
    {"alpaca", "instruct", Preamble::alpaca},
    {"alpaca_chat", "chat", Preamble::alpaca},
    {"alpaca_chat.load_camel_ai", "chat", Preamble::concise, {"message_1", "", "message_2", ""}},
    {"alpaca_chat.load_concise", "chat", Preamble::concise},
    {"alpaca_chat.load_no_prompt", "chat", Preamble::none},
    {"alpaca_chat.load_qa", "chat", Preamble::concise, {"question", "", "answer", ""}},
    {"alpaca_instruct", "instruct", Preamble::alpaca},
    {"alpaca_instruct.load_no_prompt", "instruct", Preamble::none},
    {"alpaca_w_system", "chat", Preamble::none},
    {"alpaca_w_system.load_chat", "chat", Preamble::none},
    {"alpaca_w_system.load_instruct", "instruct", Preamble::none},
    {"alpaca_w_system.load_open_orca", "orca", Preamble::none, orca_columns},
    {"alpaca_w_system.load_open_orca_chatml", "chatml", Preamble::none, orca_columns},
    {"gpteacher", "instruct", Preamble::alpaca},
    {"jeopardy", "instruct", Preamble::alpaca, {"question", "category", "answer", ""}, "what is "},
    {"oasst", "instruct", Preamble::alpaca, {"INSTRUCTION", "", "RESPONSE", ""}},
    {"summarizetldr", "tldr", Preamble::none, {"article", "", "summary", ""}},
});

std::string preamble_text(Preamble preamble, bool has_input) {
  const std::string_view context = has_input ? ", paired with an input that provides further context" : "";
  switch (preamble) {
    case Preamble::alpaca:
      return fmt::format(
          "Below is an instruction that describes a task{}. Write a response that appropriately completes "
          "the "
          "request.",
          context);
    case Preamble::concise:
      return fmt::format(
          "Below is an instruction from a USER that describes a task{}. The ASSISTANT writes a response that "
          "{} completes the request.\n\n",
          context, has_input ? "concisely and appropriately" : "appropriately and concisely");
    case Preamble::none: break;
  }
  return "";
}

}  // namespace

std::string PromptFormat::describe() const {
  std::vector<std::string> texts{system_format, format,        no_input_format,
                                 separator,     system_prompt, no_input_system_prompt,
                                 output_prefix};
  if (columns) {
    texts.insert(texts.end(), {columns->instruction, columns->input, columns->output, columns->system});
  }
  return fmt::format("{}", texts);
}

PromptFormat alpaca_format() { return format_of_type("alpaca", ""); }

std::vector<std::string_view> instruction_type_names() {
  std::vector<std::string_view> names(instruction_types.size());
  std::ranges::transform(instruction_types, names.begin(), &InstructionType::name);
  return names;
}

PromptFormat format_of_type(std::string_view type, std::string_view style) {
  const auto* found = std::ranges::find(instruction_types, type, &InstructionType::name);
  expect(found != instruction_types.end(), "a type of instructions");
  if (!style.empty() && !is_among(style, {"instruct", "chat", "chatml", "phi"})) {
    throw InputError("the prompt style must be instruct, chat, chatml or phi, not {}", in_quotes(style));
  }
  if (!style.empty() && is_among(found->style, {"orca", "tldr"})) {
    throw InputError("type: {} has only one prompt style; for another, write the format under 'type'", type);
  }
  PromptFormat format = format_of_style(style.empty() ? found->style : style);
  format.system_prompt = preamble_text(found->preamble, true);
  format.no_input_system_prompt = preamble_text(found->preamble, false);
  format.output_prefix = found->output_prefix;
  if (const auto& [instruction, input, output, system] = found->columns; !instruction.empty()) {
    format.columns =
        PromptColumns{std::string(instruction), std::string(input), std::string(output), std::string(system)};
  }
  return format;
}

std::string fill_format(std::string_view format, std::initializer_list<Placeholder> placeholders) {
  std::string text;
  while (!format.empty()) {
    const bool is_doubled = format.starts_with("{{") || format.starts_with("}}");
    if (is_doubled || (format.front() != '{' && format.front() != '}')) {
      text += format.front();
      format.remove_prefix(is_doubled ? 2 : 1);
      continue;
    }
    const std::string_view field = format.substr(0, std::min(format.find('}'), format.size()) + 1);
    std::vector<std::string> known;
    for (const Placeholder& placeholder : placeholders) {
      known.push_back(fmt::format("{{{}}}", placeholder.name));
    }
    const auto found = std::ranges::find(known, field);
    if (found == known.end()) {
      throw InputError("it has {}, but can hold only {}; write a literal brace twice", in_quotes(field),
                       fmt::join(known, " and "));
    }
    text += placeholders.begin()[found - known.begin()].text;
    format.remove_prefix(field.size());
  }
  return text;
}

}  // namespace zrun
