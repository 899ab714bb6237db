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
  // These are empty where the usual names are tried.
  std::string messages_field;
  std::string tools_field;
  std::string training_field;
  // For a key that a template reads, the key that the rows' messages have.
  std::map<std::string, std::string> message_keys;
  std::map<std::string, std::string> roles;  // For a role of the rows, that of the template.
  std::vector<std::string> roles_to_train{"assistant"};
  TrainedEnds train_on_eos = TrainedEnds::turn;
  std::optional<TrainedEnds> train_on_eot;
  std::vector<std::string> eot_tokens;
  bool drops_system_message = false;

  std::string describe() const;  // All of it.
};

}  // namespace zrun
