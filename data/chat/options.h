#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace zrun {

// Which turns' terminators are trained.
enum class TrainedEnds { turn, last, all, none };

struct TemplateText {
  std::string source;
  std::string origin;
};

// The keys of a dataset of `type: chat_template`, and the top-level ones that bear on it.
struct ChatOptions {
  std::optional<TemplateText> own_template;  // Else the tokenizer's.
  std::string template_variables = "{}";     // JSON
  std::string messages_field = "messages";
  std::string tools_field = "tools";
  std::string training_field;  // Empty for none.
  // For each key that a template reads, the key that the rows' messages have.
  std::map<std::string, std::string> message_keys{{"role", "role"}, {"content", "content"}};
  std::map<std::string, std::string> roles{{"human", "user"}, {"gpt", "assistant"}};
  std::vector<std::string> roles_to_train{"assistant"};
  TrainedEnds train_on_eos = TrainedEnds::turn;
  std::optional<TrainedEnds> train_on_eot;
  std::vector<std::string> eot_tokens;
  bool drops_system_message = false;

  const std::string& role_for(const std::string& name) const {
    const auto mapped = roles.find(name);
    return mapped == roles.end() ? name : mapped->second;
  }
  std::string describe() const;  // All of it.
};

}  // namespace zrun
