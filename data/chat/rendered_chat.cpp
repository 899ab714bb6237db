#include "data/chat/rendered_chat.h"

#include "data/chat/tool_calls.h"
#include "data/columns.h"

namespace zrun {

RenderedChat::RenderedChat(const ChatTemplate& chat_template, const OrderedJson& variables)
    : segments_by_message_(variables["messages"].size()) {
  for (size_t index = 0; const OrderedJson& message : variables["messages"]) add_message(message, index++);
  std::vector<std::string_view> texts;
  texts.reserve(sources_.size());
  for (const Source& source : sources_) texts.push_back(source.text);
  rendering_ = chat_template.jinja().trace(variables, texts);
  find_segments();
}

void RenderedChat::add_sources(const OrderedJson& value, Source source) {
  const auto add = [&](const std::string& text) {
    source.text = text;
    if (!text.empty()) sources_.push_back(source);
  };
  if (value.is_string()) add(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (value.is_object() && source.is_turn_text) add(member.key());
    add_sources(member.value(), source);
  }
}

void RenderedChat::add_message(const OrderedJson& message, size_t index) {
  for (auto member = message.begin(); member != message.end(); ++member) {
    const std::string& key = member.key();
    const OrderedJson& value = member.value();
    if (key == "content") {
      add_sources(value.is_array() ? value[0]["text"] : value, {{}, index, "content", true});
    } else if (is_among(key, reasoning_keys)) {
      add_sources(value, {{}, index, "reasoning", true});
    } else if (key == "function_calls" || key == "refusal") {
      add_sources(value, {{}, index, key, true});
    } else if (key == "tool_calls") {
      for (const OrderedJson& call : value) {
        const OrderedJson& function = function_of(call);
        for (const char* part : {"name", "arguments"}) {
          add_sources(function[part], {{}, index, "tool_calls", true});
        }
      }
    } else if (key != "role" && key != "tool_call_id" && (key != "name" || message["role"] != "tool")) {
      add_sources(value, {{}, index, key, false});
    }
  }
}

// Returns false if the part was already recorded.
bool RenderedChat::note_as_rendered(std::string_view part) {
  const auto after = rendered_.upper_bound(part.begin());
  if (after == rendered_.begin() || std::less{}(std::prev(after)->second, part.begin())) {
    rendered_.emplace_hint(after, part.begin(), part.end());
    return true;
  }
  const char*& end = std::prev(after)->second;
  if (!std::less{}(end, part.end())) return false;
  end = part.end();
  return true;
}

void RenderedChat::find_segments() {
  std::map<const char*, size_t> sources_by_start;
  for (size_t index = 0; index < sources_.size(); ++index) {
    sources_by_start[sources_[index].text.begin()] = index;
  }
  for (const jinja::Piece& piece : rendering_.pieces) {
    const size_t index = std::prev(sources_by_start.upper_bound(piece.source.begin()))->second;
    const Source& source = sources_[index];
    if (!note_as_rendered(piece.source) || !source.is_turn_text) continue;
    if (segments_.empty() || segments_.back().message != source.message) {
      const int64_t earlier_end = segments_.empty() ? 0 : segments_.back().bytes.end;
      if (!segments_.empty()) segments_.back().room.end = piece.bytes.begin;
      segments_by_message_[source.message].push_back(segments_.size());
      segments_.push_back({source.message, piece.bytes, {earlier_end, std::ssize(text())}, 0, 0});
    }
    Segment& segment = segments_.back();
    segment.bytes.end = piece.bytes.end;
    segment.last_source = index;
    segment.last_source_end = piece.source.end() - source.text.begin();
  }
}

std::span<const RenderedChat::Source> RenderedChat::sources_of(size_t message) const {
  return std::ranges::equal_range(sources_, message, {}, &Source::message);
}

std::vector<std::string_view> RenderedChat::missing_from(const Source& source) const {
  std::vector<std::string_view> missing;
  const char* next = source.text.begin();
  for (auto stretch = rendered_.lower_bound(next);
       stretch != rendered_.end() && std::less{}(stretch->first, source.text.end()); ++stretch) {
    if (stretch->first > next) missing.emplace_back(next, stretch->first);
    next = std::max(next, stretch->second);
  }
  if (next < source.text.end()) missing.emplace_back(next, source.text.end());
  return missing;
}

OrderedJson start_of_chat(const OrderedJson& variables, size_t count) {
  OrderedJson start = OrderedJson::object();
  for (const auto& [name, value] : variables.items()) {
    start[name] =
        name == "messages" ? OrderedJson(value.begin(), value.begin() + static_cast<int64_t>(count)) : value;
  }
  return start;
}

}  // namespace zrun
