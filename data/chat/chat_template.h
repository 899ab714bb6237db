#pragma once

#include <set>

#include "core/json.h"
#include "data/chat/options.h"
#include "data/jinja/template.h"

namespace zrun {

// The ways to write a message that calls a tool and has no text.
enum class NoContent { empty, null, absent };

// The message formats that a template understands. Templates do not declare them, so zrun finds them by
// rendering small test chats.
struct Conventions {
  bool needs_content_parts = false;
  bool knows_assistant = true;
  std::vector<std::string> reasoning_keys;
  bool takes_inline_reasoning = false;  // Between <think> and </think> in the content.

  bool renders_calls = false;
  bool takes_nested_calls = true;  // {"function": {"name": ...}}
  bool takes_flat_calls = true;    // {"name": ...}
  bool takes_object_arguments = true;
  bool takes_string_arguments = false;
  bool needs_call_ids = false;
  std::set<NoContent> no_content{NoContent::empty};
  bool takes_object_results = false;
  bool renders_tools = false;
  bool needs_nested_tools = false;

  std::string generation_prompt;
  std::string between_calls;  // The text between two tool calls. No token in it can be the end-of-turn token.
  std::string closing;        // What follows the last answer of a chat.
};

// A chat template together with a dataset's template variables. Thread-safe.
class ChatTemplate {
 public:
  ChatTemplate(const TemplateText& text, OrderedJson variables);

  const jinja::Template& jinja() const { return jinja_; }
  const OrderedJson& variables() const { return variables_; }
  const Conventions& conventions() const { return conventions_; }

  bool mentions(std::string_view text) const { return source_.find(text) != std::string::npos; }
  // Whether the text is a whole string literal of the template.
  bool quotes(std::string_view text) const;

 private:
  std::string source_;
  jinja::Template jinja_;
  OrderedJson variables_;
  Conventions conventions_;
};

// The length of the common prefix of two texts, without a word or tag that matches only in part.
size_t shared_start(std::string_view expected, std::string_view text);

}  // namespace zrun
