#include "data/chat/encoder.h"

#include "data/chat/chat_json.h"
#include "data/chat/omissions.h"

namespace zrun {
namespace {

const TemplateText& plain_template(const DatasetSource& source, const TokenizerTemplates& templates) {
  const std::optional<TemplateText>& text =
      source.chat.own_template ? source.chat.own_template : templates.plain;
  if (!text) {
    throw InputError(
        "{} needs a chat template, and the model's tokenizer has none; set chat_template: chatml, or give "
        "one in chat_template_jinja",
        source.label());
  }
  return *text;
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
  if (!source.chat.own_template && model.templates.for_tools) {
    for_tools_.emplace(*model.templates.for_tools, plain_.variables());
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
