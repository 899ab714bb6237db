#include "data/chat/named_templates.h"

#include "data/chat/templates.h"
#include "data/jinja/template.h"

namespace zrun {
namespace {

constexpr std::string_view chatml_source =
    R"({% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

constexpr std::string_view llama3_source =
    R"({{ bos_token }}{% for turn in messages %}{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' }})"
    R"({{ turn.content | trim + '<|eot_id|>' }}{% endfor %})"
    R"({% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %})";

// In the templates below, each line ends with a block tag, after which Jinja drops the line feed.

constexpr std::string_view alpaca_source = R"({{ bos_token }}{% for turn in messages %}
{{ '' if loop.first else '\n\n' }}{% if turn.role == 'user' %}
{{ '### Instruction:\n' + turn.content }}{% elif turn.role == 'assistant' %}
{{ '### Response:\n' + turn.content + eos_token }}{% elif turn.role == 'system' and loop.first %}
{{ turn.content }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '\n\n### Response:\n' }}{% endif %})";

// Sets `system` and `dialogue`, for the formats in which the user and the assistant must take turns.
constexpr std::string_view alternating_dialogue =
    R"({% set system = messages[0].content if messages[0].role == 'system' else none %}
{% set dialogue = messages if system is none else messages[1:] %}
{% for turn in dialogue %}
{% if turn.role != ['user', 'assistant'][loop.index0 % 2] %}
{{ raise_exception('the turns must alternate between user and assistant') }}{% endif %}
{% endfor %}
)";

constexpr std::string_view without_system =
    R"({% if system is not none %}{{ raise_exception('this format has no system message') }}{% endif %}
)";

constexpr std::string_view gemma_turns = R"({{ bos_token }}{% for turn in dialogue %}
{{ '<start_of_turn>' + ('user' if turn.role == 'user' else 'model') + '\n' }}{% if loop.first and system is not none %}
{{ system + '\n\n' }}{% endif %}
{{ turn.content | trim + '<end_of_turn>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %})";

constexpr std::string_view cohere_turns = R"({{ bos_token }}{% if system is not none %}
{{ '<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>' + system + '<|END_OF_TURN_TOKEN|>' }}{% endif %}
{% for turn in dialogue %}
{% set speaker = '<|USER_TOKEN|>' if turn.role == 'user' else '<|CHATBOT_TOKEN|>' %}
{{ '<|START_OF_TURN_TOKEN|>' + speaker + turn.content | trim + '<|END_OF_TURN_TOKEN|>' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>' }}{% endif %})";

constexpr std::string_view mistral_turns = R"({{ bos_token }}{% for turn in dialogue %}
{% if turn.role == 'assistant' %}
{{ ' ' + turn.content + eos_token }}{% else %}
{{ ' [INST] ' + (system + '\n\n' if loop.first and system is not none else '') + turn.content + ' [/INST]' }}{% endif %}
{% endfor %})";

constexpr std::string_view deepseek_source = R"({{ bos_token }}{% for turn in messages %}
{% if turn.role == 'system' %}
{{ turn.content + '\n\n' }}{% elif turn.role == 'user' %}
{{ '<｜User｜>' + turn.content }}{% elif turn.role == 'assistant' %}
{{ '<｜Assistant｜>' + turn.content + eos_token }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<｜Assistant｜>' }}{% endif %})";

constexpr std::string_view exaone_source = R"({% if messages[0].role != 'system' %}
{{ '[|system|][|endofturn|]\n' }}{% endif %}
{% for turn in messages %}
{{ '[|' + turn.role + '|]' + turn.content + ('\n' if turn.role == 'user' else '[|endofturn|]\n') }}{% endfor %}
{% if add_generation_prompt %}{{ '[|assistant|]' }}{% endif %})";

// Every user turn ends with the assistant's header, so there is no separate generation prompt.
constexpr std::string_view phi_3_source =
    R"({{ bos_token }}{% for turn in messages if turn.role in ['system', 'user', 'assistant'] %}
{% if turn.role != 'assistant' %}{{ '<|' + turn.role + '|>\n' }}{% endif %}
{{ turn.content + '<|end|>\n' }}{% if turn.role == 'user' %}{{ '<|assistant|>\n' }}{% endif %}
{% endfor %})";

constexpr std::string_view phi_35_source =
    R"({% for turn in messages if turn.role in ['user', 'assistant'] or (turn.role == 'system' and turn.content) %}
{{ '<|' + turn.role + '|>\n' + turn.content + '<|end|>\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %})";

// Qwen's formats are an opening, this part, the text of an answer, and qwen_closing. The opening sets
// `fallback`, the system message of a chat that has none. The models expect the tools' preamble to the
// letter.
constexpr std::string_view qwen_turns =
    R"({% set system = messages[0].content if messages[0].role == 'system' else fallback %}
{% if tools or system is not none %}
{{ '<|im_start|>system\n' }}{% if system is not none %}{{ system + ('\n\n' if tools else '') }}{% endif %}
{% if tools %}
{{ '# Tools\n\nYou may call one or more functions to assist with the user query.\n\n' +
   'You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n' }}{% for tool in tools %}
{{ tool | tojson + '\n' }}{% endfor %}
{{ '</tools>\n\nFor each function call, return a json object with function name and arguments within ' +
   '<tool_call></tool_call> XML tags:\n<tool_call>\n' +
   '{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>' }}{% endif %}
{{ '<|im_end|>\n' }}{% endif %}
{% for turn in messages %}
{% if turn.role == 'user' or (turn.role == 'system' and not loop.first) %}
{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% elif turn.role == 'tool' %}
{% if loop.first or messages[loop.index0 - 1].role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
{{ '\n<tool_response>\n' }}{{ turn.content }}{{ '\n</tool_response>' }}{% if loop.last or messages[loop.index].role != 'tool' %}
{{ '<|im_end|>\n' }}{% endif %}
{% elif turn.role == 'assistant' %}
{{ '<|im_start|>assistant\n' }}{% set answer = turn.content or '' %}
)";

constexpr std::string_view qwen_closing = R"({% for entry in turn.tool_calls or [] %}
{% set request = entry.function or entry %}
{{ ('\n' if answer or not loop.first else '') + '<tool_call>\n{"name": "' + request.name + '", "arguments": ' }}{% if request.arguments is string %}
{{ request.arguments }}{% else %}{{ request.arguments | tojson }}{% endif %}
{{ '}\n</tool_call>' }}{% endfor %}
{{ '<|im_end|>\n' }}{% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

constexpr std::string_view qwen_25_opening =
    "{% set fallback = 'You are Qwen, created by Alibaba Cloud. You are a helpful assistant.' %}\n";
constexpr std::string_view qwen_25_answer = "{{ answer }}";

// Qwen3 keeps reasoning only after the user's last question.
constexpr std::string_view qwen3_opening = R"({% set fallback = none %}
{% set question = namespace(index=messages | length) %}
{% for turn in messages %}
{% if turn.role == 'user' and not (turn.content.startswith('<tool_response>') and turn.content.endswith('</tool_response>')) %}
{% set question.index = loop.index0 %}
{% endif %}
{% endfor %}
)";

constexpr std::string_view qwen3_answer = R"({% if turn.reasoning_content is string %}
{% set thought = turn.reasoning_content %}
{% elif '</think>' in answer %}
{% set pieces = answer.split('</think>') %}
{% set thought = pieces[0].split('<think>')[-1].strip('\n') %}
{% set answer = pieces[-1].lstrip('\n') %}
{% else %}
{% set thought = '' %}
{% endif %}
{% if loop.index0 > question.index and (thought or loop.last) %}
{{ '<think>\n' + thought.strip('\n') + '\n</think>\n\n' + answer.lstrip('\n') }}{% else %}{{ answer }}{% endif %}
)";

constexpr std::string_view qwen3_thinking_switch = R"(
{% if add_generation_prompt and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %})";

constexpr std::string_view qwen2_vl_opening = R"({% if messages[0].role != 'system' %}
{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}
)";

struct NamedFormat {
  std::string_view name;
  std::vector<std::string_view> parts;  // Of zrun's template. Empty if only the model can supply one.
  std::string_view marker = {};         // Without parts: text that this format writes for the test chats.
};

const std::vector<NamedFormat>& named_formats() {
  static const std::vector<NamedFormat> formats{
      {"alpaca", {alpaca_source}},
      {"aya", {alternating_dialogue, cohere_turns}},
      {"chatml", {chatml_source}},
      {"cohere", {alternating_dialogue, cohere_turns}},
      {"command_a", {}, "<|START_RESPONSE|>"},
      {"deepseek_v2", {deepseek_source}},
      {"deepseek_v3", {}, "<｜User｜>"},
      {"exaone", {exaone_source}},
      {"exaone4", {}, "[|user|]\n"},
      {"falcon_h1", {}, "<|im_start|>user\n"},
      {"gemma", {alternating_dialogue, without_system, gemma_turns}},
      {"gemma3", {alternating_dialogue, gemma_turns}},
      {"gemma3n", {alternating_dialogue, gemma_turns}},
      {"gemma4", {}, "<|turn>user"},
      {"gemma4_unified", {}, "<|turn>user"},
      {"jamba", {}, "<|bom|><|user|>"},
      {"llama3", {llama3_source}},
      {"llama3_2_vision", {}, "<|start_header_id|>user"},
      {"llama4", {}, "<|header_start|>user"},
      {"llava", {}, "USER: "},
      {"metharme", {}, "<|model|>"},
      {"mistral_v1", {alternating_dialogue, mistral_turns}},
      {"mistral_v2v3", {}, "[INST] Question[/INST]"},
      {"mistral_v3_tekken", {}, "[INST]Question[/INST]"},
      {"mistral_v7_tekken", {}, "[SYSTEM_PROMPT]"},
      {"nemotron_h", {chatml_source}},
      {"phi_3", {phi_3_source}},
      {"phi_35", {phi_35_source}},
      {"phi_4", {}, "<|im_start|>user<|im_sep|>"},
      {"pixtral", {}, "[INST]Question[/INST]"},
      {"qwen2_vl", {qwen2_vl_opening, chatml_source}},
      {"qwen3", {qwen3_opening, qwen_turns, qwen3_answer, qwen_closing, qwen3_thinking_switch}},
      {"qwen3_5", {}, "<|im_start|>assistant\n<think>"},
      {"qwen_25", {qwen_25_opening, qwen_turns, qwen_25_answer, qwen_closing}},
  };
  return formats;
}

// Null if the name is unknown.
const NamedFormat* find_named_format(std::string_view name) {
  if (name.starts_with(fallback_template_prefix)) name.remove_prefix(fallback_template_prefix.size());
  const auto found = std::ranges::find(named_formats(), name, &NamedFormat::name);
  return found == named_formats().end() ? nullptr : &*found;
}

// What the template writes for chats that tell the formats apart. A chat that it refuses adds a fixed line.
std::string render_test_chats(const TemplateText& text, const TokenizerTemplates& model, bool with_tools) {
  const OrderedJson chats = OrderedJson::parse(R"([
    {"messages": [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]},
    {"messages": [{"role": "user", "content": " A\n"}, {"role": "assistant", "content": "<think>B</think> C\n"},
                  {"role": "user", "content": "D"}, {"role": "assistant", "content": "E", "reasoning_content": "F"}]},
    {"messages": [{"role": "system", "content": " A "}, {"role": "user", "content": "B"},
                  {"role": "assistant", "content": "C"}]},
    {"tools": [{"type": "function", "function": {"name": "f", "description": "A", "parameters": {}}}],
     "messages": [{"role": "user", "content": "B"},
                  {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]},
                  {"role": "tool", "content": "C"}, {"role": "assistant", "content": "D"}]}])");
  std::string rendered;
  for (OrderedJson variables : chats) {
    if (variables.contains("tools") && !with_tools) continue;
    variables.emplace("tools", nullptr);
    variables["add_generation_prompt"] = false;
    for (const auto& [name, token] : model.special_tokens) variables[name] = token;
    try {
      rendered += jinja::Template(text.source, text.origin).render(variables);
    } catch (const InputError&) {
      rendered += "refused\n";
    }
  }
  return rendered;
}

bool has_format(const TemplateText& own, const TemplateText& named, const TokenizerTemplates& model) {
  if (named.source.empty()) {
    return render_test_chats(own, model, false).find(find_named_format(named.name)->marker) !=
           std::string::npos;
  }
  const bool with_tools = named.source.find("tools") != std::string::npos;
  return render_test_chats(own, model, with_tools) == render_test_chats(named, model, with_tools);
}

}  // namespace

std::vector<std::string_view> template_names() {
  std::vector<std::string_view> names;
  for (const NamedFormat& format : named_formats()) names.push_back(format.name);
  return names;
}

bool is_template_name(std::string_view name) { return find_named_format(name) != nullptr; }

TemplateText named_template(std::string_view name) {
  const NamedFormat* format = find_named_format(name);
  expect(format != nullptr, "the name of a chat template");
  TemplateText text{.origin = fmt::format("the template {}", format->name), .name = std::string(name)};
  for (const std::string_view part : format->parts) text.source += part;
  // Many models extend these two formats with tool calls, so their names always mean the plain format.
  if (name == "chatml" || name == "llama3") text.name.clear();
  return text;
}

std::optional<TemplateText> choose_template(const std::optional<TemplateText>& configured,
                                            const TokenizerTemplates& model) {
  if (!configured || configured->name.empty()) return configured;
  if (model.plain && (configured->name.starts_with(fallback_template_prefix) ||
                      has_format(*model.plain, *configured, model))) {
    return std::nullopt;
  }
  if (!configured->source.empty()) return configured;
  throw InputError(
      "chat_template: {} needs a model whose own template has that format, and this model {}; write "
      "chat_template: jinja, and set chat_template_jinja to the chat_template.jinja of such a model",
      configured->name, model.plain ? "has another" : "has none");
}

std::string with_default_system_message(const std::string& source, const std::string& message) {
  if (message.empty()) return source;
  return "{% if messages[0].role not in ['system', 'developer'] %}"
         "{% set messages = [{'role': 'system', 'content': " +
         Json(message).dump(-1, ' ', false, Json::error_handler_t::replace) +
         "}] + messages %}{% endif %}\n" + source;
}

}  // namespace zrun
