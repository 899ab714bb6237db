#include "cli/inference/prompt_encoder.h"

#include "data/chat/templates.h"
#include "data/plain_rows.h"

namespace zrun {
namespace {

std::optional<TemplateText> default_template(const TokenizerFolder& folder) {
  if (std::optional<std::string> text = folder.text(chat_template_name)) {
    return TemplateText{std::move(*text), folder.origin(chat_template_name)};
  }
  const auto named = read_template_key(folder, tokenizer_config_name);
  return named.contains("default") ? std::optional(named.at("default")) : std::nullopt;
}

OrderedJson prompting_variables(const DataSection& data, const TokenizerConfig& config) {
  OrderedJson variables{{"tools", nullptr}, {"documents", nullptr}};
  for (const auto& [name, token] : config.named_tokens) variables[name] = token.content;
  variables.update(parse_ordered_json(data.chat_template_kwargs, "chat_template_kwargs"));
  return variables;
}

}  // namespace

PromptEncoder::PromptEncoder(const DataSection& data, Wish wish, const TokenizerFolder& folder,
                             const TokenizerDefinition& definition, const TokenizerFiles& files)
    : tokenizer_(files) {
  if (wish == Wish::plain_text) return;
  const auto first_of = [&](RowType type) {
    return std::ranges::find(data.datasets, type, &DatasetSource::type);
  };
  const bool trains_chats = first_of(RowType::chat) != data.datasets.end();
  if (const auto source = first_of(RowType::alpaca); !trains_chats && source != data.datasets.end()) {
    alpaca_ = *source;
    return;
  }
  const auto plain = std::ranges::find_if(
      data.datasets, [](const DatasetSource& source) { return source.type != RowType::tokenized; });
  if (!trains_chats && plain != data.datasets.end() && wish == Wish::as_trained) {
    adds_prefix_ = plain->type != RowType::segments;
    return;
  }
  if (const std::optional<TemplateText> text = default_template(folder)) {
    template_.emplace(*text, prompting_variables(data, definition.config));
  } else if (trains_chats || wish == Wish::dialogue) {
    throw InputError(
        "a chat needs a chat template, and the model's tokenizer has none; set chat_template, or continue "
        "plain text with --raw");
  }
}

std::vector<int32_t> PromptEncoder::encode(const Dialogue& dialogue) {
  if (template_) return encode_chat(*template_, dialogue);
  if (alpaca_) return encode_instruction(*alpaca_, dialogue);
  std::vector<int32_t> tokens = adds_prefix_ ? tokenizer_.prefix() : std::vector<int32_t>();
  tokenizer_.encode(dialogue.turns.back(), tokens);
  return tokens;
}

std::vector<int32_t> PromptEncoder::encode_chat(const ChatTemplate& chat_template, const Dialogue& dialogue) {
  OrderedJson variables = chat_template.variables();
  variables["add_generation_prompt"] = true;
  const auto add = [&](const char* role, const std::string& text) {
    const OrderedJson parts = OrderedJson::array({{{"type", "text"}, {"text", text}}});
    variables["messages"].push_back(
        {{"role", role},
         {"content", chat_template.conventions().needs_content_parts ? parts : OrderedJson(text)}});
  };
  variables["messages"] = OrderedJson::array();
  if (dialogue.system) add("system", *dialogue.system);
  for (size_t index = 0; index < dialogue.turns.size(); ++index) {
    add(index % 2 == 0 ? "user" : "assistant", dialogue.turns[index]);
  }
  std::vector<int32_t> tokens;
  tokenizer_.encode(chat_template.jinja().render(variables), tokens);
  return tokens;
}

// The prompt is a training sample up to its last output, so the two cannot differ in format.
std::vector<int32_t> PromptEncoder::encode_instruction(DatasetSource source, const Dialogue& dialogue) {
  source.train_on_inputs = false;
  source.prompt.columns.reset();  // The row below has Alpaca's column names.
  const std::vector<std::string>& turns = dialogue.turns;
  Json row{{"instruction", turns.back()}, {"output", "?"}, {"system", dialogue.system.value_or("")}};
  for (size_t index = 0; index + 1 < turns.size(); index += 2) {
    row["history"].push_back(Json::array({turns[index], turns[index + 1]}));
  }
  EncodedRow encoded = encode_alpaca_row(row, "the prompt", source, tokenizer_);
  while (!encoded.labels.empty() && encoded.labels.back() != ignored_label) encoded.labels.pop_back();
  encoded.tokens.resize(encoded.labels.size());
  return encoded.tokens;
}

}  // namespace zrun
