#include "data/chat/conversation.h"

#include "core/text.h"
#include "data/chat/message.h"
#include "data/chat/tool_calls.h"
#include "data/columns.h"

namespace zrun {
namespace {

class ChatRow {
 public:
  ChatRow(OrderedJson columns, const std::string& origin) : columns_(std::move(columns)), origin_(origin) {}

  // Takes the `configured` column, or else the first non-empty one of `usual`. Returns null if there is none.
  OrderedJson take(const std::string& configured, std::span<const std::string_view> usual) {
    const std::array only{std::string_view(configured)};
    for (const std::string_view name : configured.empty() ? usual : only) {
      if (!columns_.contains(name)) continue;
      last_name_ = name;
      OrderedJson value = std::move(columns_[name]);
      columns_.erase(name);
      if (!value.empty() && !is_empty_text(value)) return value;
    }
    return {};
  }

  OrderedJson take_json(const std::string& configured, std::span<const std::string_view> usual,
                        OrderedJson::value_t type, std::string_view wanted) {
    OrderedJson value = take(configured, usual);
    parse_if_text(value, fmt::format("{}: {}", origin_, last_name_));
    if (value.empty()) return {};
    if (value.type() == type) return value;
    throw InputError("{}: {} must be {}, not {}", origin_, in_quotes(last_name_), wanted,
                     describe(Json(value)));
  }

  OrderedJson take_messages(const DatasetSource& source) {
    const std::string& configured = source.chat.messages_field;
    OrderedJson messages =
        take_json(configured, message_columns, OrderedJson::value_t::array, "a list of messages");
    if (!last_name_.empty()) return messages;
    if (configured.empty() && columns_.contains(source.prompt_field) &&
        columns_.contains(source.completion_field)) {
      messages = take_turns(source.prompt_field, "user");
      prompt_messages_ = messages.size();
      for (OrderedJson& turn : take_turns(source.completion_field, "assistant")) {
        messages.push_back(std::move(turn));
      }
      return messages;
    }
    throw InputError("{}: {} is missing; {}", origin_,
                     in_quotes(configured.empty() ? message_columns[0] : configured),
                     columns_.contains("instruction")
                         ? "for instructions, write 'type: alpaca'"
                         : "set the dataset's field_messages to the key that holds the messages");
  }

  const std::string& last_name() const { return last_name_; }
  const OrderedJson& rest() const { return columns_; }
  // In a row with a prompt and a completion, this many messages are the prompt.
  size_t prompt_messages() const { return prompt_messages_; }

 private:
  // The column holds a list of messages, or the content of one message with this role.
  OrderedJson take_turns(const std::string& column, const char* role) {
    OrderedJson value = take(column, {});
    if (value.is_array()) return value;
    OrderedJson turns = OrderedJson::array();
    if (!value.is_null()) turns.push_back({{"role", role}, {"content", std::move(value)}});
    return turns;
  }

  size_t prompt_messages_ = 0;
  OrderedJson columns_;
  const std::string& origin_;
  std::string last_name_;  // The name of the column that was taken last.
};

// Tool calls that follow another call or an answer's text are merged into that assistant turn.
void append_message(std::vector<ChatMessage>& messages, ChatMessage next) {
  const bool continues = !messages.empty() && messages.back().role() == "assistant" && next.is_bare_call &&
                         next.has_calls() && !next.has_reasoning() && next.flag == messages.back().flag &&
                         is_empty_text(next.fields.value("content", OrderedJson("")));
  if (!continues) {
    messages.push_back(std::move(next));
    return;
  }
  for (OrderedJson& call : next.fields["tool_calls"]) {
    messages.back().fields["tool_calls"].push_back(std::move(call));
  }
}

bool opens_with_system(const std::vector<ChatMessage>& messages) {
  return !messages.empty() && is_among(messages.front().role(), {"system", "developer"});
}

// False if the chat has a system message that says something else.
bool add_system_message(std::vector<ChatMessage>& messages, ChatMessage system) {
  if (!opens_with_system(messages)) {
    messages.insert(messages.begin(), std::move(system));
    return true;
  }
  OrderedJson& own = messages.front().fields["content"];
  if (own.is_null() || is_empty_text(own)) own = system.fields["content"];
  return own == system.fields["content"];
}

// Hermes' datasets have the tools in a column, and written out in the system message as the template would.
bool lists_tools(const std::vector<ChatMessage>& messages, OrderedJson& tools,
                 const ChatTemplate& chat_template) {
  if (!opens_with_system(messages) || !chat_template.mentions("<tools>")) return false;
  const OrderedJson system = messages.front().fields.value("content", OrderedJson());
  const auto holds = [&](const OrderedJson& text) {
    return system.is_string() && text.is_string() &&
           system.get_ref<const std::string&>().find(text.get_ref<const std::string&>()) != std::string::npos;
  };
  return holds("<tools>") && std::ranges::all_of(tools, [&](OrderedJson& tool) {
           return tool.is_object() && holds(function_of(tool).value("name", OrderedJson()));
         });
}

Turn describe_turn(const ChatMessage& message, const MessageReader& reader, const DatasetSource& source,
                   Findings& findings) {
  const auto names_it = [&](const std::string& name) {
    const std::string role = reader.role_for(name);
    return role == message.role() || (role == "assistant" && message.is_answer);
  };
  const bool by_role = source.train_on_inputs || std::ranges::any_of(source.chat.roles_to_train, names_it);
  Turn turn{message.given_role, message.is_answer, message.flag.value_or(by_role)};
  turn.has_null_content = message.fields.value("content", OrderedJson()).is_null();
  const bool is_known =
      message.is_answer || is_among(message.role(), {"system", "developer", "user", "tool", "observation",
                                                     "ipython", "environment"});
  if (!is_known && !turn.is_trained) findings.push_back({Finding::Kind::other_role, message.given_role});
  return turn;
}

}  // namespace

Conversation read_conversation(OrderedJson columns, const std::string& origin, const DatasetSource& source,
                               const ChatTemplate& plain, const ChatTemplate& for_tools) {
  const ChatOptions& options = source.chat;
  ChatRow row(std::move(columns), origin);
  const OrderedJson given = row.take_messages(source);
  OrderedJson tools =
      row.take_json(options.tools_field, tool_columns, OrderedJson::value_t::array, "a list of tools");
  const ChatTemplate& chat_template = tools.is_null() ? plain : for_tools;
  const Conventions& conventions = chat_template.conventions();
  Conversation conversation{&chat_template, chat_template.variables()};
  Findings& findings = conversation.findings;

  MessageReader reader(options, chat_template, findings);
  std::vector<ChatMessage> messages;
  for (size_t index = 0; index < given.size(); ++index) {
    for (ChatMessage& message : reader.read(given[index], fmt::format("{}: message {}", origin, index + 1))) {
      if (index < row.prompt_messages() && !source.train_on_inputs) message.flag = false;
      append_message(messages, std::move(message));
    }
  }
  const OrderedJson system = row.take("", system_columns);
  if (options.drops_system_message) {
    if (opens_with_system(messages)) messages.erase(messages.begin());
  } else if (!system.is_null() && !messages.empty() &&
             !add_system_message(messages,
                                 reader.read({{"role", "system"}, {"content", system}}, origin).back())) {
    findings.push_back({Finding::Kind::lost_column, row.last_name()});
  }
  for (const ChatMessage& message : messages) {
    conversation.turns.push_back(describe_turn(message, reader, source, findings));
  }
  fit_messages(messages, conventions, origin);

  OrderedJson own_variables =
      row.take_json(std::string(template_variables_column), {}, OrderedJson::value_t::object, "an object");
  drop_null_members(own_variables);
  if (!own_variables.is_null()) conversation.variables.update(own_variables);
  if (!tools.is_null()) {
    fit_tools(tools, conventions, origin);
    if (!conventions.renders_tools) findings.push_back({Finding::Kind::ignored_tools});
    if (!lists_tools(messages, tools, chat_template)) conversation.variables["tools"] = std::move(tools);
  }
  OrderedJson& listed = conversation.variables["messages"] = OrderedJson::array();
  for (ChatMessage& message : messages) listed.push_back(std::move(message.fields));

  for (const auto& [name, value] : row.rest().items()) {
    findings.push_back({Finding::Kind::unused_column, name});
  }
  return conversation;
}

}  // namespace zrun
