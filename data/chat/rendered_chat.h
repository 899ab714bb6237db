#pragma once

#include <map>

#include "data/chat/chat_template.h"

namespace zrun {

// A rendered chat, with the position of each message's text in it.
class RenderedChat {
 public:
  // One string value in a message.
  struct Source {
    std::string_view text;
    size_t message;
    std::string_view part;  // "content", "reasoning", "tool_calls", or another key.
    bool is_turn_text;      // False for keys that are rendered in a header or not at all.
  };

  // A range of the rendered text that comes from one message, interrupted only by the template's own text.
  struct Segment {
    size_t message;
    Range bytes;
    Range room;  // From the end of the previous segment to the start of the next.
    // The source of the segment's end. It is the same when only a prefix of the chat is rendered.
    size_t last_source;
    size_t last_source_end;
  };

  // `variables` must outlive it, and stay as they are.
  RenderedChat(const ChatTemplate& chat_template, const OrderedJson& variables);

  const std::string& text() const { return rendering_.text; }
  const std::vector<jinja::Piece>& marked() const { return rendering_.marked; }
  // In the order of the rendered text. If the template repeats a text, its first occurrence counts.
  const std::vector<Segment>& segments() const { return segments_; }
  const std::vector<size_t>& segments_of(size_t message) const { return segments_by_message_[message]; }
  std::span<const Source> sources_of(size_t message) const;

  // The parts of a source that the template did not render.
  std::vector<std::string_view> missing_from(const Source& source) const;

 private:
  void add_sources(const OrderedJson& value, Source source);
  void add_message(const OrderedJson& message, size_t index);
  bool note_as_rendered(std::string_view part);
  void find_segments();

  std::vector<Source> sources_;  // By message.
  jinja::Rendering rendering_;
  std::map<const char*, const char*> rendered_;  // The rendered parts of the sources, from start to end.
  std::vector<Segment> segments_;
  std::vector<std::vector<size_t>> segments_by_message_;
};

// The variables for rendering the first `count` messages alone.
OrderedJson start_of_chat(const OrderedJson& variables, size_t count);

}  // namespace zrun
