#pragma once

#include "data/chat/chat_template.h"
#include "data/tokenizer/tokenizer.h"
#include "data/tokenizer/tokenizer_definition.h"
#include "runtime/config/config.h"

namespace zrun {

// What has been said so far. The user and the model take turns, and the user has the first and the last.
struct Dialogue {
  std::optional<std::string> system;
  std::vector<std::string> turns;
};

// Turns a dialogue into the tokens that the model continues, in the format that the run trains on.
class PromptEncoder {
 public:
  enum class Wish { as_trained, dialogue, plain_text };

  PromptEncoder(const DataSection& data, Wish wish, const TokenizerFolder& folder,
                const TokenizerDefinition& definition, const TokenizerFiles& files);

  // If so, only the last turn counts, and the response continues it.
  bool is_plain_text() const { return !template_ && !alpaca_; }

  std::vector<int32_t> encode(const Dialogue& dialogue);

 private:
  std::vector<int32_t> encode_chat(const ChatTemplate& chat_template, const Dialogue& dialogue);
  std::vector<int32_t> encode_instruction(DatasetSource source, const Dialogue& dialogue);

  Tokenizer tokenizer_;
  std::optional<ChatTemplate> template_;
  std::optional<DatasetSource> alpaca_;
  bool adds_prefix_ = true;
};

}  // namespace zrun
