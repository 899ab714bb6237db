#include "data/chat/chat_template.h"

#include "data/columns.h"

namespace zrun {
namespace {

bool holds(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

struct CallForm {
  bool is_nested = true;
  bool has_object_arguments = true;
  NoContent content = NoContent::empty;
  bool has_id = false;
};

class Prober {
 public:
  explicit Prober(const ChatTemplate& chat_template) : template_(chat_template) {}

  Conventions find() {
    found_.needs_content_parts = !renders_answer();
    if (!renders_answer()) {
      found_ = {.knows_assistant =
                    !template_.quotes("gpt") && !template_.quotes("bot") && !template_.quotes("model")};
    }
    probe_prompt();
    probe_calls();
    probe_reasoning();
    probe_tools();
    return found_;
  }

 private:
  OrderedJson message(const char* role, const char* text) const {
    const OrderedJson part{{"type", "text"}, {"text", text}};
    return {{"role", role},
            {"content", found_.needs_content_parts ? OrderedJson::array({part}) : OrderedJson(text)}};
  }

  // Renders a user's question followed by `later`. Returns an empty string if the template raises an error.
  std::string render(const std::vector<OrderedJson>& later,
                     const OrderedJson& variables = OrderedJson::object()) const {
    OrderedJson all = template_.variables();
    all.update(variables);
    all["messages"] = OrderedJson::array({message("user", "zq_question")});
    for (const OrderedJson& next : later) all["messages"].push_back(next);
    try {
      return template_.jinja().render(all);
    } catch (const InputError&) {
      return "";
    }
  }

  OrderedJson answer() const { return message("assistant", "zq_answer"); }
  bool renders_answer() const { return holds(render({answer()}), "zq_answer"); }

  void probe_prompt() {
    const std::string prompted = render({}, {{"add_generation_prompt", true}});
    found_.generation_prompt = prompted.substr(shared_start(prompted, render({})));
    const std::string answered = render({answer()});
    const std::string_view text = "zq_answer";
    if (holds(answered, text)) found_.closing = answered.substr(answered.rfind(text) + text.size());
  }

  OrderedJson calling_message(const CallForm& form) const {
    const OrderedJson arguments{{"zq_key", "zq_value"}};
    OrderedJson call{{"name", "zq_call"},
                     {"arguments", form.has_object_arguments ? arguments : OrderedJson(arguments.dump())}};
    if (form.is_nested) call = {{"type", "function"}, {"function", call}};
    if (form.has_id) call["id"] = "zq0000001";
    OrderedJson calling = message("assistant", "");
    calling["tool_calls"] = OrderedJson::array({call});
    if (form.content == NoContent::null) calling["content"] = nullptr;
    if (form.content == NoContent::absent) calling.erase("content");
    return calling;
  }

  // Scores how well the template renders a call in this format. 0 means that the call is missing.
  int score(const CallForm& form) const {
    const std::string text = render({calling_message(form)});
    if (!holds(text, "zq_call")) return 0;
    const bool prints_python = holds(text, "'zq_key': ") && !holds(text, "'arguments': ");
    const bool is_encoded_twice = holds(text, "\\\"zq_key");
    const bool prints_none = holds(text, "None") && !holds(render({answer()}), "None");
    return 1 + (holds(text, "zq_value") && !prints_python && !is_encoded_twice ? 2 : 0) +
           (prints_none ? 0 : 1);
  }

  void probe_calls() {
    int best = 0;
    for (const bool has_id : {false, true}) {
      for (const bool is_nested : {true, false}) {
        for (const bool has_object_arguments : {true, false}) {
          for (const NoContent content : {NoContent::empty, NoContent::null, NoContent::absent}) {
            const CallForm form{is_nested, has_object_arguments, content, has_id};
            if (const int points = score(form); points > best) {
              std::tie(best, call_form_) = std::pair{points, form};
            }
          }
        }
      }
    }
    if (best == 0) return;
    const auto works_with = [&]<class Value>(Value CallForm::* member, Value value) {
      CallForm form = call_form_;
      form.*member = value;
      return score(form) == best;
    };
    found_.renders_calls = true;
    found_.needs_call_ids = call_form_.has_id;
    found_.takes_nested_calls = works_with(&CallForm::is_nested, true);
    found_.takes_flat_calls = works_with(&CallForm::is_nested, false);
    found_.takes_object_arguments = works_with(&CallForm::has_object_arguments, true);
    found_.takes_string_arguments = works_with(&CallForm::has_object_arguments, false);
    found_.no_content.clear();
    for (const NoContent content : {NoContent::empty, NoContent::null, NoContent::absent}) {
      if (works_with(&CallForm::content, content)) found_.no_content.insert(content);
    }
    probe_results();
    probe_parallel_calls();
  }

  void probe_parallel_calls() {
    OrderedJson calling = calling_message(call_form_);
    calling["tool_calls"].push_back(OrderedJson(calling["tool_calls"][0]));
    const std::string text = render({calling});
    const size_t begin = text.find("zq_value");
    const size_t end = text.find("zq_call", begin);
    if (end != std::string::npos) found_.between_calls = text.substr(begin, end - begin);
  }

  void probe_results() {
    const OrderedJson result{{"role", "tool"},
                             {"name", "zq_call"},
                             {"tool_call_id", "zq0000001"},
                             {"content", {{"zq_field", "zq_result"}}}};
    const std::string text = render({calling_message(call_form_), result});
    found_.takes_object_results = holds(text, "zq_result") && !holds(text, "'zq_field': ");
  }

  void probe_reasoning() {
    for (const std::string_view key : reasoning_keys) {
      // Some templates render the reasoning of tool calls alone.
      for (OrderedJson reasoned : {answer(), calling_message(call_form_)}) {
        reasoned[std::string(key)] = "zq_reason";
        if (!holds(render({reasoned}), "zq_reason")) continue;
        found_.reasoning_keys.emplace_back(key);
        break;
      }
    }
    found_.takes_inline_reasoning =
        template_.mentions("<think>") &&
        holds(render({message("assistant", "<think>\nzq_reason\n</think>\n\nzq_answer")}), "zq_reason");
  }

  void probe_tools() {
    const OrderedJson function = OrderedJson::parse(R"({"name": "zq_tool", "description": "zq", "parameters":
        {"type": "object", "properties": {"zq_key": {"type": "string", "description": "zq"}}, "required": ["zq_key"]}})");
    const auto renders = [&](const OrderedJson& tool) {
      return holds(render({answer()}, {{"tools", OrderedJson::array({tool})}}), "zq_tool");
    };
    const bool takes_flat = renders(function);
    found_.renders_tools = takes_flat || renders({{"type", "function"}, {"function", function}});
    found_.needs_nested_tools = found_.renders_tools && !takes_flat;
  }

  const ChatTemplate& template_;
  Conventions found_;
  CallForm call_form_;
};

}  // namespace

ChatTemplate::ChatTemplate(const TemplateText& text, OrderedJson variables)
    : source_(text.source),
      jinja_(text.source, text.origin),
      variables_(std::move(variables)),
      conventions_(Prober(*this).find()) {}

bool ChatTemplate::quotes(std::string_view text) const {
  return mentions(fmt::format("'{}'", text)) || mentions(fmt::format("\"{}\"", text));
}

size_t shared_start(std::string_view expected, std::string_view text) {
  constexpr std::string_view spaces = " \t\n";
  const size_t shared = std::ranges::mismatch(expected, text).in1 - expected.begin();
  if (shared == expected.size()) return shared;
  // A generation prompt that opens the reasoning has a line feed after the tag. A bare tag belongs to the
  // answer.
  constexpr std::string_view reasoning_tag = "<think>";
  if (spaces.find(expected[shared]) != std::string_view::npos) {
    return shared - (expected.substr(0, shared).ends_with(reasoning_tag) ? reasoning_tag.size() : 0);
  }
  const size_t last_end = expected.substr(0, shared).find_last_of(" \t\n>]:");
  return last_end == std::string_view::npos ? 0 : last_end + 1;
}

}  // namespace zrun
