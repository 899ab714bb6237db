#pragma once

#include <map>

#include "data/chat/chat_template.h"

namespace zrun {

// A chat as its template writes it, with the place of each message's text.
class RenderedChat {
 public:
  // A string of a message.
  struct Source {
    std::string_view text;
    size_t message;
    std::string_view part;  // "content", "reasoning", "tool_calls", or another key.
    bool is_turn_text;      // Other keys go into headers, if anywhere.
  };

  // A stretch of one message's text, in which only the template's own words come between.
  struct Segment {
    size_t message;
    Range bytes;
    Range room;  // From the text before it to the text after it.
    // Where its end came from, which is the same in a rendering of the chat's start.
    size_t last_source;
    size_t last_source_end;
  };

  // `variables` must outlive it, and stay as they are.
  RenderedChat(const ChatTemplate& chat_template, const OrderedJson& variables);

  const std::string& text() const { return rendering_.text; }
  const std::vector<jinja::Piece>& marked() const { return rendering_.marked; }
  // In the order of the text. What a template repeats counts where it comes first.
  const std::vector<Segment>& segments() const { return segments_; }
  const std::vector<size_t>& segments_of(size_t message) const { return segments_by_message_[message]; }
  std::span<const Source> sources_of(size_t message) const;

  // The stretches of a source that are nowhere in the text.
  std::vector<std::string_view> missing_from(const Source& source) const;

 private:
  void add_sources(const OrderedJson& value, Source source);
  void add_message(const OrderedJson& message, size_t index);
  bool note_as_rendered(std::string_view part);
  void find_segments();

  std::vector<Source> sources_;  // By message.
  jinja::Rendering rendering_;
  std::map<const char*, const char*> rendered_;  // The ends of stretches of sources, by their starts.
  std::vector<Segment> segments_;
  std::vector<std::vector<size_t>> segments_by_message_;
};

// The variables for rendering the first `count` messages alone.
OrderedJson start_of_chat(const OrderedJson& variables, size_t count);

}  // namespace zrun
