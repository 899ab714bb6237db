#include "data/chat/turn_finder.h"

namespace zrun {

Range TurnFinder::room_of_empty(size_t message) const {
  const std::vector<Segment>& segments = rendered_.segments();
  for (size_t earlier = message; earlier-- > 0;) {
    if (rendered_.segments_of(earlier).empty()) continue;
    const Segment& before = segments[rendered_.segments_of(earlier).back()];
    return {before.bytes.end, before.room.end};
  }
  return {0, segments.empty() ? std::ssize(rendered_.text()) : segments.front().bytes.begin};
}

std::vector<TurnFinder::Segment> TurnFinder::segments_of(size_t message) {
  std::vector<Segment> segments;
  for (const size_t index : rendered_.segments_of(message)) segments.push_back(rendered_.segments()[index]);
  if (!segments.empty() || !conversation_.turns[message].is_answer) return segments;
  const Range room = room_of_empty(message);
  Segment empty{message, {room.end, room.end}, room, 0, 0};
  empty.bytes.begin = empty.bytes.end = prompt_end(empty);
  return {empty};
}

// Empty messages fall into the same gap between segments, so their roles count too.
std::string TurnFinder::roles_before(const Segment& segment) const {
  std::string roles;
  for (size_t earlier = segment.message; earlier-- > 0;) {
    roles += conversation_.turns[earlier].given_role + '\n';
    if (!rendered_.segments_of(earlier).empty()) break;
  }
  return roles;
}

int64_t TurnFinder::prompt_end(const Segment& segment) {
  // Rendering a long chat again for each answer would take quadratic time. So later answers reuse the prompt
  // of an earlier one, for as long as it fits as well. It does not where a template numbers the turns.
  constexpr int64_t prompts_always_rendered = 16;
  if (const auto known = tails_.find(roles_before(segment));
      known != tails_.end() && prompts_rendered_ >= prompts_always_rendered) {
    const size_t shared = shared_start(known->second.text, text_from(segment.room.begin));
    if (shared >= known->second.shared) {
      return std::min(segment.room.begin + static_cast<int64_t>(shared), segment.room.end);
    }
  }
  ++prompts_rendered_;
  const std::optional<int64_t> end = compare_with_prompt(segment);
  return std::min(end ? *end : search_generation_prompt(segment), segment.room.end);
}

// Returns nullopt if the template cannot render the chat up to this answer, or omits the message before it.
std::optional<int64_t> TurnFinder::compare_with_prompt(const Segment& segment) {
  const ChatTemplate& chat_template = *conversation_.chat_template;
  OrderedJson variables = start_of_chat(conversation_.variables, segment.message);
  variables["add_generation_prompt"] = true;
  // axolotl's own templates read this, to render the start of a conversation as they do within all of it.
  variables["real_last_index"] = conversation_.turns.size() - 1;
  std::string tail;
  try {
    const std::string prompt = chat_template.jinja().render(variables);
    if (std::ssize(prompt) >= segment.room.begin &&
        text_from(0).starts_with(std::string_view(prompt).substr(0, segment.room.begin))) {
      tail = prompt.substr(segment.room.begin);
    } else {
      // Templates render the last messages in ways of their own, so only what follows them can be compared.
      const RenderedChat start(chat_template, variables);
      const auto before = std::ranges::lower_bound(rendered_.segments(), segment.room.begin, {},
                                                   [](const Segment& other) { return other.bytes.end; });
      if (start.segments().empty() || before == rendered_.segments().end()) return std::nullopt;
      const Segment& last = start.segments().back();
      if (last.last_source != before->last_source || last.last_source_end != before->last_source_end) {
        return std::nullopt;
      }
      tail = start.text().substr(last.bytes.end);
    }
  } catch (const InputError&) {
    return std::nullopt;
  }
  const size_t shared = shared_start(tail, text_from(segment.room.begin));
  const int64_t end = segment.room.begin + static_cast<int64_t>(shared);
  // Without text of the message before, a difference may lie in that message's header or in a preamble.
  const bool follows_text = segment.message > 0 && !rendered_.segments_of(segment.message - 1).empty();
  if (shared < tail.size() && !follows_text) return std::nullopt;
  tails_[roles_before(segment)] = {std::move(tail), shared};
  return end;
}

int64_t TurnFinder::search_generation_prompt(const Segment& segment) const {
  const std::string_view room =
      text_from(segment.room.begin).substr(0, segment.bytes.begin - segment.room.begin);
  // A generation prompt may end with more than earlier turns have, such as an opening <think>.
  for (std::string_view prompt = conversation_.chat_template->conventions().generation_prompt;
       !prompt.empty();
       prompt = prompt.substr(0, shared_start(prompt, prompt.substr(0, prompt.size() - 1)))) {
    const size_t start = segment.bytes.empty() ? room.find(prompt) : room.rfind(prompt);
    if (start != std::string_view::npos) {
      return segment.room.begin + static_cast<int64_t>(start + prompt.size());
    }
  }
  return segment.bytes.begin;
}

bool TurnFinder::has_calls(const Segment& segment) const {
  const std::vector<size_t>& own = rendered_.segments_of(segment.message);
  return !own.empty() && rendered_.segments()[own.front()].bytes == segment.bytes &&
         conversation_.variables["messages"][segment.message].contains("tool_calls");
}

std::string TurnFinder::closing_when_last(const Segment& segment) const {
  const ChatTemplate& chat_template = *conversation_.chat_template;
  if (segment.message + 1 == conversation_.turns.size()) return std::string(text_from(segment.bytes.end));
  if (!has_calls(segment)) return chat_template.conventions().closing;
  // What lies between the chat's opening and this turn does not matter, and would take quadratic time.
  const auto first_answer = std::ranges::find(conversation_.turns, true, &Turn::is_answer);
  OrderedJson variables = start_of_chat(conversation_.variables, first_answer - conversation_.turns.begin());
  OrderedJson& calling =
      variables["messages"].emplace_back(conversation_.variables["messages"][segment.message]);
  // Gemma 4 writes a call's text after the result.
  if (rendered_.segments_of(segment.message).size() > 1) calling["content"] = "";
  try {
    const RenderedChat start(chat_template, variables);
    return start.segments().empty() ? "" : start.text().substr(start.segments().back().bytes.end);
  } catch (const InputError&) {
    return "";
  }
}

}  // namespace zrun
