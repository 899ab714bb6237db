#include "data/chat/content_finder.h"

#include <set>

#include "core/text.h"

namespace zrun {
namespace {

constexpr size_t excerpt_rounds = 8;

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

}  // namespace

ContentFinder::ContentFinder(const OrderedJson& messages, std::span<const int32_t> tokens, Render render)
    : messages_(messages), tokens_(tokens), render_(std::move(render)) {
  const bool has_assistant = std::ranges::any_of(
      messages, [](const OrderedJson& message) { return message["role"] == "assistant"; });
  const OrderedJson answering_role = has_assistant ? OrderedJson("assistant") : messages.back()["role"];
  size_t round = 0;
  for (const OrderedJson& message : messages) {
    if (!rounds_.empty() && message["role"] == answering_role) ++round;
    if (message["role"] == "user") last_question_round_ = round;
    rounds_.push_back(round);
  }
}

Range ContentFinder::find(size_t turn) {
  std::optional<Range> content;
  if (rounds_.back() > 2 * excerpt_rounds) content = find_through_excerpt(turn);
  if (!content) content = find_in(messages_, tokens_, turn, earlier_.end);
  if (content->empty()) return {};
  earlier_turn_ = turn;
  earlier_ = *content;
  return earlier_;
}

// The chat up to the turn is rendered twice, once with other content. Some templates render a last turn in a
// way of its own, or refuse to end there; those get the other content in the whole chat. If they refuse that,
// as when a call loses its result, the tokens that the first way found are looked for.
Range ContentFinder::find_in(const OrderedJson& messages, std::span<const int32_t> tokens, size_t turn,
                             int64_t earlier_end) const {
  const auto with_stand_in = [&](OrderedJson changed) {
    changed[turn] = stand_in_for(changed[turn]);
    return render_(std::move(changed), messages.size());
  };
  std::vector<int32_t> opening;
  Range content;
  if (turn + 1 < messages.size()) {
    try {
      const OrderedJson start(messages.begin(), messages.begin() + static_cast<int64_t>(turn) + 1);
      opening = render_(start, messages.size());
      content = differing_part(opening, with_stand_in(start));
      if (!content.empty() && differing_part(opening, tokens).begin >= content.end) return content;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the next way may do.
    }
  }
  try {
    return differing_part(tokens, with_stand_in(messages));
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

Range ContentFinder::find_in(const Excerpt& excerpt, size_t turn, int64_t earlier_end) const {
  const size_t own_turn = std::ranges::lower_bound(excerpt.turns, turn) - excerpt.turns.begin();
  return find_in(excerpt.messages, excerpt.tokens, own_turn, earlier_end);
}

// Templates look at the opening, the last question and the end, so every excerpt has those.
std::optional<ContentFinder::Excerpt> ContentFinder::cut_excerpt(size_t turn) const {
  Excerpt excerpt{.end_round = rounds_[turn] + excerpt_rounds};
  std::set<size_t> kept{0, last_question_round_, rounds_.back()};
  for (size_t round = rounds_[earlier_turn_]; round <= excerpt.end_round; ++round) kept.insert(round);
  for (const size_t round : kept) {
    const auto [first, last] = std::ranges::equal_range(rounds_, round);
    for (auto member = first; member != last; ++member) {
      excerpt.messages.push_back(messages_[excerpt.turns.emplace_back(member - rounds_.begin())]);
    }
  }
  excerpt.tokens = render_(excerpt.messages, excerpt.messages.size());
  if (earlier_.empty()) return excerpt;
  const Range earlier = find_in(excerpt, earlier_turn_, 0);
  if (earlier.size() != earlier_.size()) return std::nullopt;
  excerpt.shift = earlier_.begin - earlier.begin;
  return excerpt;
}

// Nothing if the template renders the excerpt otherwise than the chat, as one that numbers the turns does.
std::optional<Range> ContentFinder::find_through_excerpt(size_t turn) {
  try {
    if (!excerpt_ || rounds_[turn] >= excerpt_->end_round) excerpt_ = cut_excerpt(turn);
    if (!excerpt_) return std::nullopt;
    const Range earlier = earlier_.shifted(-excerpt_->shift);
    const Range content = find_in(*excerpt_, turn, earlier.end);
    if (content.begin >= earlier.end && content.end + excerpt_->shift <= std::ssize(tokens_) &&
        std::equal(excerpt_->tokens.begin() + earlier.begin, excerpt_->tokens.begin() + content.end,
                   tokens_.begin() + earlier_.begin)) {
      return content.shifted(excerpt_->shift);
    }
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the chat itself may do.
  }
  excerpt_.reset();
  return std::nullopt;
}

}  // namespace zrun
