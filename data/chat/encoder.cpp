#include "data/chat/encoder.h"

#include "core/text.h"
#include "data/chat/content_finder.h"

namespace zrun {
namespace {

jinja::Template compile_plain_template(const DatasetSource& source, const TokenizerTemplates& templates) {
  const std::optional<TemplateText>& text =
      source.chat.own_template ? source.chat.own_template : templates.plain;
  if (!text) {
    throw InputError(
        "{} needs a chat template, and the model's tokenizer has none; set chat_template: chatml, or give "
        "one in chat_template_jinja",
        source.label());
  }
  return {text->source, text->origin};
}

std::optional<int64_t> find_terminator(std::span<const int32_t> tokens, Range content,
                                       std::span<const int32_t> ids) {
  constexpr int64_t most_between = 3;
  for (int64_t at = content.end; at <= content.end + most_between && at < std::ssize(tokens); ++at) {
    if (std::ranges::find(ids, tokens[at]) != ids.end()) return at;
  }
  return std::nullopt;
}

}  // namespace

ChatEncoder::ChatEncoder(const DatasetSource& source, const TokenizerTemplates& templates,
                         const Tokenizer& tokenizer, const RowLimits& limits)
    : limits_(limits),
      plain_(compile_plain_template(source, templates)),
      variables_{{"documents", nullptr}, {"add_generation_prompt", false}} {
  const ChatOptions& options = source.chat;
  if (!options.own_template && templates.for_tools) {
    for_tools_.emplace(templates.for_tools->source, templates.for_tools->origin);
  }
  for (const auto& [name, token] : templates.special_tokens) variables_[name] = token;
  variables_.update(parse_ordered_json(options.template_variables, "chat_template_kwargs"));

  const Terminator of_text{{tokenizer.end_token()}, options.train_on_eos};
  Terminator of_turn{.trained = options.train_on_eot.value_or(options.train_on_eos)};
  for (const std::string& token : options.eot_tokens) {
    const std::optional<int32_t> id = tokenizer.find_token(token);
    if (!id) {
      throw InputError("eot_tokens has {}, which is not a token of the model; check its spelling",
                       in_quotes(token));
    }
    of_turn.ids.push_back(*id);
  }
  if (of_turn.ids.empty()) of_turn.ids = of_text.ids;
  if (of_turn.trained != of_text.trained && std::ranges::count(of_turn.ids, tokenizer.end_token()) > 0) {
    throw InputError(
        "{}: train_on_eot differs from train_on_eos, but both apply to {}; list other eot_tokens",
        source.label(), in_quotes(tokenizer.spelling(tokenizer.end_token())));
  }
  terminators_ = {of_turn, of_text};
}

std::vector<int32_t> ChatEncoder::render(OrderedJson messages, size_t chat_size, const OrderedJson& tools,
                                         Tokenizer& tokenizer) const {
  OrderedJson variables = variables_;
  // axolotl's own templates read this, to render the start of a conversation as they do within all of it.
  if (messages.size() < chat_size) variables["real_last_index"] = chat_size - 1;
  variables["messages"] = std::move(messages);
  variables["tools"] = tools;
  std::vector<int32_t> ids;
  tokenizer.encode((for_tools_ && !tools.is_null() ? *for_tools_ : plain_).render(variables), ids);
  return ids;
}

bool ChatEncoder::leaves_out_calls(const Conversation& conversation, std::span<const int32_t> tokens,
                                   Tokenizer& tokenizer) const {
  const auto has_calls = [](const OrderedJson& message) {
    return message.contains("tool_calls") && !message["tool_calls"].empty();
  };
  if (std::ranges::none_of(conversation.messages, has_calls)) return false;
  OrderedJson messages = conversation.messages;
  for (OrderedJson& message : messages) message.erase("tool_calls");
  try {
    return std::ranges::equal(
        render(std::move(messages), conversation.messages.size(), conversation.tools, tokenizer), tokens);
  } catch (const InputError&) {
    return false;
  }
}

void ChatEncoder::label_terminators(const Conversation& conversation, std::span<const Range> contents,
                                    EncodedRow& row) const {
  std::vector<bool> is_terminated(contents.size());
  bool any_trained = false;
  for (const auto& [ids, trained] : terminators_) {
    std::optional<int64_t> last;
    any_trained |= trained != TrainedEnds::none;
    for (size_t turn = 0; turn < contents.size() && trained != TrainedEnds::none; ++turn) {
      if (contents[turn].empty() || (!conversation.trained[turn] && trained != TrainedEnds::all)) continue;
      const std::optional<int64_t> place = find_terminator(row.tokens, contents[turn], ids);
      if (!place || *place >= limits_.longest_row) continue;
      is_terminated[turn] = true;
      last = place;
      if (trained != TrainedEnds::last) row.labels[*place] = row.tokens[*place];
    }
    if (last) row.labels[*last] = row.tokens[*last];
  }

  for (size_t turn = 0; turn < contents.size() && any_trained; ++turn) {
    if (contents[turn].empty() || contents[turn].begin >= limits_.longest_row ||
        !conversation.trained[turn]) {
      continue;
    }
    if (is_terminated[turn]) {
      ++row.chat.terminated;
    } else if (conversation.messages[turn]["role"] == "assistant") {
      const int64_t end = contents[turn].end;
      row.chat.add({.open = 1,
                    .first_closer =
                        end < std::min(std::ssize(row.tokens), limits_.longest_row) ? row.tokens[end] : -1});
    }
  }
}

EncodedRow ChatEncoder::encode(const Conversation& conversation, Tokenizer& tokenizer) const {
  if (conversation.messages.empty()) return {};
  const auto render_with_tools = [&](OrderedJson messages, size_t chat_size) {
    return render(std::move(messages), chat_size, conversation.tools, tokenizer);
  };
  EncodedRow row{.tokens = render_with_tools(conversation.messages, conversation.messages.size())};
  row.labels.assign(row.tokens.size(), ignored_label);
  const bool too_long = std::ssize(row.tokens) > limits_.longest_row;
  if (too_long && limits_.excess_length != ExcessLength::truncate) return row;

  const bool needs_all = std::ranges::count(terminators_, TrainedEnds::all, &Terminator::trained) > 0;
  row.chat.flagged = conversation.flagged;
  row.chat.rows_without_their_calls = leaves_out_calls(conversation, row.tokens, tokenizer) ? 1 : 0;
  std::vector<Range> contents;
  ContentFinder finder(conversation.messages, row.tokens, render_with_tools);
  // Each turn costs a render, so those past the cut are left out.
  while (contents.size() < conversation.messages.size() &&
         (contents.empty() || contents.back().begin < limits_.longest_row)) {
    const bool trained = conversation.trained[contents.size()];
    const Range content = trained || needs_all ? finder.find(contents.size()) : Range{};
    if (trained && content.empty()) ++row.chat.empty;
    contents.push_back(content);
    if (trained) {
      std::copy_n(row.tokens.begin() + content.begin, content.size(), row.labels.begin() + content.begin);
    }
  }
  label_terminators(conversation, contents, row);
  return row;
}

}  // namespace zrun
