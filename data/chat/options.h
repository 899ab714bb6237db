#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace zrun {

// In which turns the EOS or end-of-turn token is trained.
enum class TrainedEnds { turn, last, all, none };

struct TemplateText {
  std::string source;
  std::string origin;
  std::string name = {};  // Set if the model's own template may take its place; see choose_template.
};

// The keys of a dataset of `type: chat_template`, and the top-level ones that bear on it.
struct ChatOptions {
  std::optional<TemplateText> own_template;  // Overrides the tokenizer's template.
  std::string template_variables = "{}";     // JSON
  std::string default_system_message;
  std::string split_thinking_key;  // If set, tagged reasoning moves from an answer's text to this key.
  // Column names. If one is empty, the usual names are tried.
  std::string messages_field;
  std::string tools_field;
  std::string training_field;
  // Maps a key that templates read to the key that the dataset's messages use.
  std::map<std::string, std::string> message_keys;
  std::map<std::string, std::string> roles;  // Maps the dataset's roles to the template's.
  std::vector<std::string> roles_to_train{"assistant"};
  TrainedEnds train_on_eos = TrainedEnds::turn;
  std::optional<TrainedEnds> train_on_eot;
  std::vector<std::string> eot_tokens;
  bool drops_system_message = false;

  std::string describe() const;  // Every member as text, for the token cache's stamp.
};

}  // namespace zrun
