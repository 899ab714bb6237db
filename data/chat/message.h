#pragma once

#include "data/chat/chat_json.h"
#include "data/chat/chat_template.h"
#include "data/finding.h"

namespace zrun {

// A message converted to the standard keys: role, content, and optionally reasoning and tool_calls.
struct ChatMessage {
  const std::string& role() const { return fields["role"].get_ref<const std::string&>(); }
  bool has_calls() const { return fields.contains("tool_calls"); }
  bool has_reasoning() const;

  OrderedJson fields = OrderedJson::object();
  std::string given_role;
  bool is_answer = false;     // Whether the model writes such turns.
  bool is_bare_call = false;  // A call that the row gives as a message of its own.
  std::optional<bool> flag;   // Whether the message itself asks to be trained.
};

// Understands ShareGPT's, OpenAI's, Anthropic's and LLaMA-Factory's messages. Errors start with an origin.
class MessageReader {
 public:
  // All three must outlive the reader.
  MessageReader(const ChatOptions& options, const ChatTemplate& chat_template, Findings& findings)
      : options_(options), template_(chat_template), findings_(findings) {}

  // Returns one message, plus one for each tool result inside its content.
  std::vector<ChatMessage> read(const OrderedJson& given, const std::string& origin);

  // The template's name for a role of the data or the config.
  std::string role_for(const std::string& name) const;

 private:
  OrderedJson with_standard_keys(const OrderedJson& given) const;
  std::optional<bool> take_flag(ChatMessage& message, const OrderedJson& given, const std::string& origin);
  std::vector<ChatMessage> split_content(ChatMessage message, const std::string& origin);
  void read_calls(ChatMessage& message, const std::string& origin) const;

  const ChatOptions& options_;
  const ChatTemplate& template_;
  Findings& findings_;
};

// These convert messages and tools to the formats that a template needs. Formats that it understands are
// unchanged.
void fit_messages(std::vector<ChatMessage>& messages, const Conventions& conventions,
                  const std::string& origin);
void fit_tools(OrderedJson& tools, const Conventions& conventions, const std::string& origin);

// Whether the content is a list of typed parts. Pass `may_be_data` for a tool result, which can be any JSON.
bool is_made_of_parts(const OrderedJson& content, bool may_be_data);

// Moves the parts of a message's content into its text, reasoning and calls. Returns a message for each
// tool result among them.
std::vector<OrderedJson> split_parts(OrderedJson& fields, Findings& findings, const std::string& origin);

}  // namespace zrun
