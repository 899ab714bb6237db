#pragma once

#include "data/chat/chat_template.h"
#include "data/finding.h"

namespace zrun {

// A message of any dialect, with the standard keys: a role, content, and perhaps reasoning and tool_calls.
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

  // One message, unless its content has tool results, which become messages of their own.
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

}  // namespace zrun
