#pragma once

#include "data/chat/conversation.h"
#include "data/chat/rendered_chat.h"

namespace zrun {

// Finds where the model starts and stops writing an answer, by rendering the chat as it was at that point.
class TurnFinder {
 public:
  using Segment = RenderedChat::Segment;

  // Both must outlive it.
  TurnFinder(const Conversation& conversation, const RenderedChat& rendered)
      : conversation_(conversation), rendered_(rendered) {}

  // The segments of a message. An empty answer gets an empty segment where its text would be.
  std::vector<Segment> segments_of(size_t message);

  // The end of the generation prompt before an answer's first segment.
  int64_t prompt_end(const Segment& segment);

  // Whether it is the part of an answer that has the calls.
  bool has_calls(const Segment& segment) const;

  // What the template writes after a segment of an answer if the chat ends there.
  std::string closing_when_last(const Segment& segment) const;

 private:
  // What follows the earlier messages' text in a generation prompt, and how much of it the chat had.
  struct PromptTail {
    std::string text;
    size_t shared = 0;
  };

  Range room_of_empty(size_t message) const;
  std::string roles_before(const Segment& segment) const;
  std::optional<int64_t> compare_with_prompt(const Segment& segment);
  int64_t search_generation_prompt(const Segment& segment) const;
  std::string_view text_from(int64_t offset) const {
    return std::string_view(rendered_.text()).substr(offset);
  }

  const Conversation& conversation_;
  const RenderedChat& rendered_;
  int64_t prompts_rendered_ = 0;
  std::map<std::string, PromptTail> tails_;  // By the roles that lead up to the answer.
};

}  // namespace zrun
