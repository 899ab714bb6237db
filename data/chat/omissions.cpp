#include "data/chat/conversation.h"

#include "core/text.h"
#include "data/jinja/python_text.h"

namespace zrun {
namespace {

using Parts = std::set<std::string_view>;

// A template cuts out the markers that it knows, such as </think>, and writes its own.
bool is_only_markup(std::string_view text, const ChatTemplate& chat_template) {
  constexpr size_t longest_marker_bytes = 64;
  for (text = trim(text); text.starts_with('<');) {
    const size_t end = text.substr(0, longest_marker_bytes).find('>');
    if (end == std::string_view::npos || !chat_template.mentions(text.substr(0, end + 1))) break;
    text = trim(text.substr(end + 1));
  }
  return jinja::strip_spaces(text, jinja::Ends::both).empty();
}

// Inline reasoning is what comes before the closing tag.
std::string_view part_of(std::string_view missing, const RenderedChat::Source& source) {
  const size_t reasoning_end =
      source.part == "content" ? source.text.rfind("</think>") : std::string_view::npos;
  return reasoning_end != std::string_view::npos && missing.begin() < source.text.begin() + reasoning_end
             ? "reasoning"
             : source.part;
}

// Rows often repeat the reasoning under a second key, or in the content.
bool is_repeated(const RenderedChat::Source& source, const RenderedChat& rendered) {
  if (source.part != "reasoning") return false;
  return std::ranges::any_of(rendered.segments_of(source.message), [&](size_t index) {
    const Range bytes = rendered.segments()[index].bytes;
    return std::string_view(rendered.text()).substr(bytes.begin, bytes.size()).find(trim(source.text)) !=
           std::string_view::npos;
  });
}

Parts lost_parts(const RenderedChat& rendered, size_t message, const ChatTemplate& chat_template) {
  Parts lost;
  for (const RenderedChat::Source& source : rendered.sources_of(message)) {
    if (!source.is_turn_text) continue;
    for (const std::string_view missing : rendered.missing_from(source)) {
      // A switch such as /no_think is a literal of the template, and only part of the text.
      const bool is_switch = missing.size() < source.text.size() && chat_template.quotes(trim(missing));
      if (is_only_markup(missing, chat_template) || is_switch || is_repeated(source, rendered)) continue;
      lost.insert(part_of(missing, source));
    }
  }
  return lost;
}

class OmissionFinder {
 public:
  OmissionFinder(Conversation& conversation, const RenderedChat& rendered)
      : conversation_(conversation), rendered_(rendered) {}

  void check(size_t message) {
    Turn& turn = conversation_.turns[message];
    const Parts lost = lost_parts(rendered_, message, *conversation_.chat_template);
    const bool is_gone = rendered_.segments_of(message).empty();
    if (is_gone && lost.contains("content") && !lost.contains("tool_calls")) {
      report(Finding::Kind::lost_turn, turn.given_role);
    } else {
      for (const std::string_view part : lost) report(kind_of_loss(message, part, is_gone), part);
    }
    const bool has_lost_key = check_other_keys(message, is_gone && lost.empty());
    // An answer that is missing must not teach the model to say nothing.
    const bool is_missing =
        is_gone && lost.empty() && !has_lost_key && turn.is_answer && turn.has_null_content;
    if (is_missing && turn.is_trained) report(Finding::Kind::empty_answer, "");
    if (is_missing || has_lost_key || (is_gone && !lost.empty())) turn.is_trained = false;
  }

 private:
  void report(Finding::Kind kind, std::string_view name) {
    conversation_.findings.push_back({kind, std::string(name)});
  }

  // Keys that turns with text have too are metadata. Any other key of an empty turn may hold its text.
  bool is_metadata(std::string_view key) {
    if (!metadata_keys_) {
      metadata_keys_ = Parts{"name", "id"};
      for (const RenderedChat::Segment& segment : rendered_.segments()) {
        for (const RenderedChat::Source& source : rendered_.sources_of(segment.message)) {
          metadata_keys_->insert(source.part);
        }
      }
    }
    return metadata_keys_->contains(key);
  }

  // Returns whether any of the keys holds text that would be omitted.
  bool check_other_keys(size_t message, bool is_empty) {
    std::map<std::string_view, bool> is_used;
    for (const RenderedChat::Source& source : rendered_.sources_of(message)) {
      if (source.is_turn_text) continue;
      const std::vector<std::string_view> missing = rendered_.missing_from(source);
      is_used[source.part] |= missing.size() != 1 || missing[0].size() < source.text.size();
    }
    bool has_loss = false;
    for (const auto& [key, used] : is_used) {
      if (used) continue;
      const bool is_omission = is_empty && !is_metadata(key);
      report(is_omission ? Finding::Kind::lost_key : Finding::Kind::ignored_key, key);
      has_loss |= is_omission;
    }
    return has_loss;
  }

  Finding::Kind kind_of_loss(size_t message, std::string_view part, bool is_gone) {
    if (part != "tool_calls" && conversation_.turns[message].is_answer && keeps_when_last(message, part)) {
      return Finding::Kind::stripped_part;
    }
    const bool is_whole_turn = is_gone && part != "reasoning";
    return conversation_.turns[message].is_trained || is_whole_turn ? Finding::Kind::lost_part
                                                                    : Finding::Kind::untrained_part;
  }

  // Rendering takes time proportional to the chat's length, so only one turn of each kind is tested.
  bool keeps_when_last(size_t message, std::string_view part) {
    if (message + 1 == conversation_.turns.size()) return false;
    const bool has_calls = conversation_.variables["messages"][message].contains("tool_calls");
    const auto [known, is_new] = kept_when_last_.try_emplace({part, has_calls}, false);
    if (!is_new) return known->second;
    const ChatTemplate& chat_template = *conversation_.chat_template;
    const OrderedJson start = start_of_chat(conversation_.variables, message + 1);
    try {
      known->second = !lost_parts(RenderedChat(chat_template, start), message, chat_template).contains(part);
    } catch (const InputError&) {
      known->second = part == "reasoning" && !chat_template.conventions().reasoning_keys.empty();
    }
    return known->second;
  }

  Conversation& conversation_;
  const RenderedChat& rendered_;
  std::map<std::pair<std::string_view, bool>, bool> kept_when_last_;
  std::optional<Parts> metadata_keys_;
};

}  // namespace

void find_omissions(Conversation& conversation, const RenderedChat& rendered) {
  OmissionFinder finder(conversation, rendered);
  for (size_t message = 0; message < conversation.turns.size(); ++message) finder.check(message);
}

}  // namespace zrun
