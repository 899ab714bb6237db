#include "data/chat/encoder.h"

#include "core/text.h"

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

// It must differ from the real content at both ends, or the tokens there would pass for the template's.
OrderedJson stand_in_for(const OrderedJson& message) {
  const auto content = message.find("content");
  const std::string_view text =
      content != message.end() && content->is_string() ? trim(content->get_ref<const std::string&>()) : "";
  const bool has_calls = message.contains("tool_calls");
  const std::string_view opening =
      text.starts_with('[') || (has_calls && !text.starts_with('@')) ? "@" : "[[";
  const std::string_view closing = text.ends_with(']') || (has_calls && !text.ends_with('@')) ? "@" : "]]";
  OrderedJson stand_in{{"role", message["role"]}, {"content", fmt::format("{}stand_in{}", opening, closing)}};
  for (const char* key : {"name", "tool_call_id"}) {
    if (message.contains(key)) stand_in[key] = message[key];
  }
  return stand_in;
}

// What is left of `real` without the tokens that it shares with `other` at the front and at the back.
Range differing_part(std::span<const int32_t> real, std::span<const int32_t> other) {
  const int64_t front = std::ranges::mismatch(real, other).in1 - real.begin();
  const int64_t back =
      std::ranges::mismatch(real.rbegin(), real.rend(), other.rbegin(), other.rend()).in1 - real.rbegin();
  return {front, std::max(front, std::ssize(real) - back)};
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

std::vector<int32_t> ChatEncoder::render(OrderedJson messages, const Conversation& whole,
                                         Tokenizer& tokenizer) const {
  OrderedJson variables = variables_;
  // axolotl's own templates read this, to render the start of a conversation as they do within all of it.
  if (messages.size() < whole.messages.size()) variables["real_last_index"] = whole.messages.size() - 1;
  variables["messages"] = std::move(messages);
  variables["tools"] = whole.tools;
  std::vector<int32_t> ids;
  tokenizer.encode((for_tools_ && !whole.tools.is_null() ? *for_tools_ : plain_).render(variables), ids);
  return ids;
}

// The conversation up to the turn is rendered twice, once with other content. Some templates render a last
// turn in a way of its own, or refuse to end there; those get the other content in the whole conversation. If
// they refuse that, as when a call loses its result, the tokens that the first way found are looked for.
Range ChatEncoder::find_content(const Conversation& conversation, size_t turn,
                                std::span<const int32_t> tokens, int64_t earlier_end,
                                Tokenizer& tokenizer) const {
  const auto with_stand_in = [&](OrderedJson messages) {
    messages[turn] = stand_in_for(messages[turn]);
    return render(std::move(messages), conversation, tokenizer);
  };
  const OrderedJson& all = conversation.messages;
  std::vector<int32_t> opening;
  Range content;
  if (turn + 1 < all.size()) {
    try {
      const OrderedJson start(all.begin(), all.begin() + static_cast<int64_t>(turn) + 1);
      opening = render(start, conversation, tokenizer);
      content = differing_part(opening, with_stand_in(start));
      if (!content.empty() && differing_part(opening, tokens).begin >= content.end) return content;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the next way may do.
    }
  }
  try {
    return differing_part(tokens, with_stand_in(all));
  } catch (const InputError& error) {
    const auto found = std::ranges::search(tokens.subspan(earlier_end),
                                           std::span(opening).subspan(content.begin, content.size()));
    if (!found.empty()) return Range{0, content.size()}.shifted(found.begin() - tokens.begin());
    throw InputError(
        "cannot find the tokens of message {}, because the template refuses other content in its place ({}); "
        "leave that message untrained",
        turn + 1, error.what());
  }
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
    return std::ranges::equal(render(std::move(messages), conversation, tokenizer), tokens);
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
  EncodedRow row{.tokens = render(conversation.messages, conversation, tokenizer)};
  row.labels.assign(row.tokens.size(), ignored_label);
  const bool too_long = std::ssize(row.tokens) > limits_.longest_row;
  if (too_long && limits_.excess_length != ExcessLength::truncate) return row;

  const bool needs_all = std::ranges::count(terminators_, TrainedEnds::all, &Terminator::trained) > 0;
  row.chat.flagged = conversation.flagged;
  row.chat.rows_without_their_calls = leaves_out_calls(conversation, row.tokens, tokenizer) ? 1 : 0;
  std::vector<Range> contents;
  int64_t earlier_end = 0;
  // Each turn costs a render, so those past the cut are left out.
  while (contents.size() < conversation.messages.size() &&
         (contents.empty() || contents.back().begin < limits_.longest_row)) {
    const bool trained = conversation.trained[contents.size()];
    const Range content =
        trained || needs_all ? find_content(conversation, contents.size(), row.tokens, earlier_end, tokenizer)
                             : Range{};
    if (!content.empty()) earlier_end = content.end;
    if (trained && content.empty()) ++row.chat.empty;
    contents.push_back(content.empty() ? Range{} : content);
    if (trained) {
      std::copy_n(row.tokens.begin() + content.begin, content.size(), row.labels.begin() + content.begin);
    }
  }
  label_terminators(conversation, contents, row);
  return row;
}

}  // namespace zrun
