#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/json.h"
#include "core/numbers.h"

namespace zrun {

// Finds the tokens that a template makes of each message's content, by rendering other content in its place.
//
// Rendering a long chat for each of its turns would take quadratic time. So a turn is looked for in an
// excerpt, whose answer counts if all its tokens since the turn before are those of the chat.
class ContentFinder {
 public:
  // Gives the tokens of `messages`, which are all or the start of a chat of `chat_size` messages.
  using Render = std::function<std::vector<int32_t>(OrderedJson messages, size_t chat_size)>;

  // `messages` and their `tokens` must outlive it.
  ContentFinder(const OrderedJson& messages, std::span<const int32_t> tokens, Render render);

  // For ascending turns. Empty if nothing of the content is rendered.
  Range find(size_t turn);

 private:
  struct Excerpt {
    std::vector<size_t> turns;  // Of the chat, for each of `messages`.
    OrderedJson messages = OrderedJson::array();
    std::vector<int32_t> tokens;
    size_t end_round = 0;  // It serves the rounds before this.
    int64_t shift = 0;     // From its tokens to the chat's.
  };

  Range find_in(const OrderedJson& messages, std::span<const int32_t> tokens, size_t turn,
                int64_t earlier_end) const;
  Range find_in(const Excerpt& excerpt, size_t turn, int64_t earlier_end) const;
  std::optional<Excerpt> cut_excerpt(size_t turn) const;
  std::optional<Range> find_through_excerpt(size_t turn);

  const OrderedJson& messages_;
  std::span<const int32_t> tokens_;
  Render render_;
  // Each answer starts a round, so that any choice of rounds after round 0 is a sound chat.
  std::vector<size_t> rounds_;  // By turn.
  size_t last_question_round_ = 0;
  std::optional<Excerpt> excerpt_;
  // The last content that was not empty.
  size_t earlier_turn_ = 0;
  Range earlier_;
};

}  // namespace zrun
