#include "data/chat/encoder.h"

#include "core/text.h"
#include "data/chat/chat_json.h"
#include "data/chat/conversation.h"

namespace zrun {
namespace {

TemplateText with_default_system(TemplateText text, const ChatOptions& options) {
  text.source = with_default_system_message(text.source, options.default_system_message);
  return text;
}

// The message is a literal of the template, so the search for omissions does not cover it.
void require_default_system(const ChatTemplate& chat_template, const std::string& message) {
  if (message.empty()) return;
  OrderedJson variables = chat_template.variables();
  variables["messages"] = OrderedJson::parse(
      R"([{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}])");
  std::string reason = "leaves it out";
  try {
    if (chat_template.jinja().render(variables).find(trim(message)) != std::string::npos) return;
  } catch (const InputError& error) {
    reason = fmt::format("refuses it ({})", error.what());
  }
  throw InputError(
      "default_system_message is set, but the chat template {}; choose a chat_template that has system "
      "messages, or put the text into each chat's first turn",
      reason);
}

TemplateText plain_template(const DatasetSource& source, const TokenizerTemplates& templates) {
  std::optional<TemplateText> text = choose_template(source.chat.own_template, templates);
  if (!text) text = templates.plain;
  if (!text) {
    throw InputError(
        "{} needs a chat template, and the model's tokenizer has none; set chat_template: chatml, or give "
        "one in chat_template_jinja",
        source.label());
  }
  return with_default_system(*text, source.chat);
}

OrderedJson template_variables(const ChatOptions& options, const TokenizerTemplates& templates) {
  OrderedJson variables{{"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", false}};
  for (const auto& [name, token] : templates.special_tokens) variables[name] = token;
  variables.update(parse_ordered_json(options.template_variables, "chat_template_kwargs"));
  return variables;
}

}  // namespace

ChatEncoder::ChatEncoder(const DatasetSource& source, const ChatModel& model, const Tokenizer& tokenizer,
                         const RowLimits& limits)
    : source_(source),
      limits_(limits),
      plain_(plain_template(source, model.templates), template_variables(source.chat, model.templates)),
      stops_(source, model.stop_ids, tokenizer) {
  require_default_system(plain_, source.chat.default_system_message);
  if (model.templates.for_tools && !choose_template(source.chat.own_template, model.templates)) {
    for_tools_.emplace(with_default_system(*model.templates.for_tools, source.chat), plain_.variables());
  }
}

EncodedRow ChatEncoder::encode(std::string_view row_json, const std::string& origin,
                               Tokenizer& tokenizer) const {
  OrderedJson columns = parse_chat_json(row_json, origin);
  std::string prefix;
  try {
    Conversation conversation =
        read_conversation(std::move(columns), origin, source_, plain_, for_tools_ ? *for_tools_ : plain_);
    prefix = origin + ": ";
    return encode(conversation, tokenizer);
  } catch (const InputError& error) {
    const std::string_view advice =
        prefix.empty() ? "" : ". If it refuses a role, the dataset's 'roles' or drop_system_message may help";
    return {.findings = {{Finding::Kind::invalid_row, std::string(invalid_rows_name)}},
            .error = fmt::format("{}{}{}", prefix, error.what(), advice)};
  }
}

EncodedRow ChatEncoder::encode(Conversation& conversation, Tokenizer& tokenizer) const {
  if (conversation.turns.empty()) return {};
  const RenderedChat rendered(*conversation.chat_template, conversation.variables);
  EncodedRow row;
  tokenizer.encode(rendered.text(), row.tokens);
  row.labels.assign(row.tokens.size(), ignored_label);
  if (std::ssize(row.tokens) <= limits_.longest_row || limits_.excess_length == ExcessLength::truncate) {
    find_omissions(conversation, rendered);
    label_turns(conversation, rendered, stops_, limits_.longest_row, tokenizer, row);
  }
  std::ranges::move(conversation.findings, std::back_inserter(row.findings));
  return row;
}

}  // namespace zrun
