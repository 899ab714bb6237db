#include "runtime/config/dataset_types.h"

#include <map>

#include "core/text.h"
#include "data/chat/named_templates.h"
#include "data/files/file_name.h"
#include "runtime/config/config_value.h"

namespace zrun {
namespace {

// The chat reader knows the column and role names of all these variants.
bool is_sharegpt(std::string_view type) {
  return is_among(type, {"sharegpt", "sharegpt_simple", "sharegpt.load_role", "sharegpt.load_ultrachat"});
}

void require_valid_format(std::string_view key, const std::string& format,
                          std::initializer_list<Placeholder> placeholders) {
  try {
    fill_format(format, placeholders);
  } catch (const InputError& error) {
    throw InputError("type.{} is invalid: {}", key, error.what());
  }
}

std::string with_instruction_as_input(std::string format) {
  constexpr std::string_view input = "{input}";
  for (size_t at = 0; at < format.size(); at += format.compare(at, 2, "{{") == 0 ? 2 : 1) {
    if (format.compare(at, input.size(), input) == 0) format.replace(at, input.size(), "{instruction}");
  }
  return format;
}

// The defaults are axolotl's.
void read_own_format(DatasetEntry& entry, const ConfigValue& value) {
  PromptFormat format{"{system}", "{instruction} {input} ", "{instruction} "};
  PromptColumns columns;
  const std::map<std::string_view, std::string*> texts{{"field_system", &columns.system},
                                                       {"field_instruction", &columns.instruction},
                                                       {"field_input", &columns.input},
                                                       {"field_output", &columns.output},
                                                       {"system_prompt", &format.system_prompt},
                                                       {"system_format", &format.system_format},
                                                       {"format", &format.format},
                                                       {"no_input_format", &format.no_input_format}};
  std::set<std::string> given;
  for (const auto& [name, member] : value.members()) {
    if (member.node().IsNull()) continue;
    if (!texts.contains(name)) {
      throw InputError(
          "unknown key {}; a format has field_system, field_instruction, field_input, field_output, "
          "system_prompt, system_format, format and no_input_format",
          in_quotes(member.key()));
    }
    if (member.node().IsMap()) member.reject("a string; put quotes around one that starts with a brace");
    if (!given.insert(name).second) throw InputError("{} is set twice; keep one", in_quotes(member.key()));
    *texts.at(name) = member.node().IsScalar() && member.node().Scalar().empty() ? "" : member.text();
  }
  require_valid_format("system_format", format.system_format, {{"system", ""}});
  require_valid_format("format", format.format, {{"instruction", ""}, {"input", ""}});
  require_valid_format("no_input_format", format.no_input_format, {{"instruction", ""}});
  // Many datasets call the instruction 'input', and it must not be read a second time by default.
  if (!given.contains("field_input") && is_among(columns.input, {columns.instruction, columns.output})) {
    // axolotl then finds an input in every row, so it uses `format`.
    if (given.contains("format") && columns.input == columns.instruction) {
      format.no_input_format = with_instruction_as_input(format.format);
      given.insert("no_input_format");
    }
    columns.input.clear();
  }
  const std::array all{columns.instruction, columns.input, columns.output, columns.system};
  for (const std::string& column : all) {
    if (!column.empty() && std::ranges::count(all, column) > 1) {
      throw InputError(
          "the format reads the column {} twice; give field_instruction, field_input, field_output and "
          "field_system a column each, or '' for none",
          in_quotes(column));
    }
  }
  format.no_input_system_prompt = format.system_prompt;
  format.columns = columns;
  entry.source.type = RowType::alpaca;
  entry.source.prompt = format;
  entry.pending.has_only_input_format = given.contains("format") && !given.contains("no_input_format");
}

// FastChat's names, which axolotl took for `conversation`.
void apply_conversation(DatasetEntry& entry) {
  const std::string& given = entry.pending.conversation;
  std::string name = given == "llama-3" ? "llama3" : given;
  if (!is_template_name(name)) {
    throw InputError(
        "conversation {} is not supported; give the dataset a chat_template instead, such as chatml, "
        "tokenizer_default, or jinja with chat_template_jinja",
        in_quotes(given));
  }
  TemplateChoice& choice = entry.chat_template;
  if (choice.jinja || !is_among(choice.name, {"", "tokenizer_default", name})) {
    throw InputError("conversation: {} and the dataset's chat_template name two formats; keep one", given);
  }
  choice.name = std::move(name);
}

void apply_prompt_style(DatasetEntry& entry) {
  const PendingDatasetKeys& keys = entry.pending;
  std::set<std::string> styles{keys.style_in_type, keys.prompt_style,
                               keys.type == "alpaca_chat" ? keys.conversation : ""};
  styles.erase("");
  if (styles.size() > 1) {
    throw InputError("the dataset names the prompt styles {} and {}; keep one", in_quotes(*styles.begin()),
                     in_quotes(*styles.rbegin()));
  }
  entry.source.prompt = format_of_type(keys.type, styles.empty() ? "" : *styles.begin());
}

void apply_thinking_keys(const PendingDatasetKeys& keys, ChatOptions& chat) {
  if (keys.field_thinking != PendingDatasetKeys{}.field_thinking ||
      keys.template_thinking_key != keys.field_thinking) {
    chat.message_keys.emplace(keys.template_thinking_key, keys.field_thinking);
  }
  if (keys.split_thinking) chat.split_thinking_key = keys.template_thinking_key;
}

}  // namespace

void read_dataset_type(DatasetEntry& entry, const ConfigValue& value) {
  if (value.node().IsMap()) return read_own_format(entry, value);
  const std::string text = to_lower_ascii(trim(value.text()));
  const size_t colon = text.find(':');
  const std::string type = entry.pending.type = text.substr(0, colon);
  if (colon != std::string::npos) entry.pending.style_in_type = text.substr(colon + 1);

  const std::map<std::string_view, RowType> others{{"chat_template", RowType::chat},
                                                   {"completion", RowType::completion},
                                                   {"pretrain", RowType::completion},
                                                   {"prompt_completion", RowType::prompt_completion},
                                                   {"input_output", RowType::segments}};
  std::vector<std::string_view> names = instruction_type_names();
  if (is_among(type, names)) {
    entry.source.type = RowType::alpaca;
  } else if (is_sharegpt(type) && is_among(entry.pending.style_in_type, {"", "chat"})) {
    entry.source.type = RowType::chat;
  } else if (others.contains(text)) {
    entry.source.type = others.at(text);
  } else {
    names.emplace_back("sharegpt");
    for (const auto& other : others) names.push_back(other.first);
    const std::optional<std::string_view> suggestion = nearest(text, names);
    throw InputError(
        "type {} is not supported; {}use chat_template, alpaca, prompt_completion, input_output, completion, "
        "or a format of your own, as docs/data.md describes",
        in_quotes(value.text()), suggestion ? fmt::format("did you mean '{}'? Otherwise ", *suggestion) : "");
  }
}

void settle_dataset_keys(DatasetEntry& entry, Config& config) {
  const PendingDatasetKeys& keys = entry.pending;
  DatasetSource& source = entry.source;
  const auto note_if = [&](bool holds, const std::string& text) {
    if (holds && std::ranges::count(config.notices, text) == 0) config.notices.push_back(text);
  };

  const bool has_styles = is_among(keys.type, instruction_type_names());
  if (has_styles) apply_prompt_style(entry);
  if (is_sharegpt(keys.type) && !keys.conversation.empty()) apply_conversation(entry);
  apply_thinking_keys(keys, source.chat);
  if (keys.names_pair && (source.type == RowType::tokenized || source.type == RowType::completion)) {
    source.type = RowType::prompt_completion;
  }
  if (keys.names_pair && source.type != RowType::prompt_completion && source.type != RowType::chat) {
    throw InputError("field_prompt and field_completion need type: prompt_completion or chat_template");
  }
  if (keys.train_on_split && !keys.names_split) entry.splits = *keys.train_on_split;
  // As in axolotl, a folder or a repository is tested on its test split.
  if (entry.is_for_testing && !keys.names_split && !keys.train_on_split && source.data_files.empty() &&
      !FileName(source.path).is_data()) {
    entry.splits = {Split{.text = "test", .name = "test"}};
  }
  if (source.shard.index >= source.shard.count) {
    throw InputError("shards_idx is {}, but it counts from 0 and must be below shards, which is {}",
                     source.shard.index, source.shard.count);
  }
  source.shard.seed = config.seed;
  source.chat.default_system_message = config.data.default_system_message;
  // In axolotl, the top-level template takes the place of the tokenizer's.
  if (entry.chat_template.name.starts_with(fallback_template_prefix) && config.data.chat_template.text()) {
    entry.chat_template.name.clear();
  }

  note_if(has_styles && !keys.prompt_style.empty() && keys.style_in_type.empty(),
          fmt::format("using prompt_style: {0}; axolotl ignores that key, and needs type: {1}:{0}",
                      keys.prompt_style, keys.type));
  note_if(!has_styles && !keys.prompt_style.empty(), "prompt_style has an effect only on Alpaca's types");
  note_if(!keys.conversation.empty() && !is_sharegpt(keys.type) && keys.type != "alpaca_chat",
          "conversation has an effect only with type: sharegpt or alpaca_chat");
  note_if(keys.train_on_split && keys.names_split, "train_on_split has no effect beside split");
  note_if(keys.train_on_split && !keys.names_split && entry.splits.front().text != Split{}.text,
          "using train_on_split; axolotl ignores that key, and needs split");
  note_if(source.type == RowType::chat && !config.data.default_system_message.empty(),
          "chats without a system turn get default_system_message; axolotl uses that key only to replace "
          "a template's own default");
  note_if(keys.has_only_input_format,
          "a dataset's type has a format but no no_input_format, so rows without an input get the prompt "
          "'{instruction} '");
}

}  // namespace zrun
