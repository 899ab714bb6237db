#pragma once

#include <unordered_map>

#include "data/tokenizer/tokenizer_folder.h"

namespace zrun {

// An entry of `added_tokens`, without its id.
struct DeclaredToken {
  // `token` is a text or an object. If `is_special`, it is special whatever it says.
  static DeclaredToken parse(const Json& token, bool is_special, const std::string& origin);
  Json json() const;
  bool operator==(const DeclaredToken&) const = default;

  std::string content;
  bool single_word = false;
  bool lstrip = false;
  bool rstrip = false;
  bool normalized = false;
  bool special = true;
};

// A tokenizer.json whose small parts can be read and replaced. The vocabulary takes long to parse, so that
// happens only for a question that the added tokens do not answer.
class TokenizerJson {
 public:
  struct Entry {
    bool operator==(const Entry&) const = default;

    int32_t id = 0;
    DeclaredToken token;
  };

  explicit TokenizerJson(const TokenizerFolder& folder);

  const std::string& origin() const { return origin_; }
  // What has not been replaced stays byte for byte.
  std::string text() const;

  // One of truncation, padding, normalizer and pre_tokenizer.
  const Json& part(std::string_view name) const { return parts_.at(name); }
  void replace_part(std::string_view name, const Json& value);
  // A member of `model`, or null.
  Json model_option(std::string_view name) const;

  const std::vector<Entry>& added_tokens() const { return added_; }
  const Entry* find_added(const std::string& content) const;
  std::optional<int32_t> find_token(const std::string& content);
  int64_t vocabulary_size() { return std::ssize(vocabulary()); }
  // One more than the largest id of an added token, and of any token.
  int64_t end_of_added_ids() const { return next_added_id_; }
  int64_t end_of_ids();

  // As the tokenizers library does it: a known token keeps its id, and a new one gets the next.
  void add_token(const DeclaredToken& token);
  // Puts `token` in the place of the added token `content`.
  void replace_token(const std::string& content, const DeclaredToken& token);
  // Gives added tokens new texts, all at once, and in the vocabulary too if they are there.
  void rename_tokens(const std::map<std::string, std::string>& new_by_old);

 private:
  Json parse_part(std::string_view text) const;
  const Json& vocabulary();

  std::string origin_;
  std::string text_;
  Json parts_;
  Json replaced_parts_ = Json::object();
  std::vector<Entry> added_;
  std::unordered_map<std::string, size_t> added_index_;
  int32_t next_added_id_ = 0;
  bool has_changed_tokens_ = false;
  std::optional<Json> vocabulary_;
};

}  // namespace zrun
