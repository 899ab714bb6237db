#include "runtime/config/token_keys.h"

#include "core/hash.h"
#include "core/json.h"
#include "core/text.h"

namespace zrun {
namespace {

std::string checked_token(const std::string& text, const ConfigValue& value) {
  if (text.size() <= kibi && !find_invalid_utf8(text)) return text;
  throw InputError("{} has {}, but a token must be valid UTF-8 of at most {} bytes", value.key(),
                   in_quotes(text), format_count(kibi));
}

// In quotes, a newline, a 0 or the word "no" is a token like any other.
bool names_no_token(const ConfigValue& value) {
  const YAML::Node& node = value.node();
  return value.is_off() && (!node.IsScalar() || node.Tag() != "!" || node.Scalar().empty());
}

std::vector<std::string> checked_tokens(const ConfigValue& value) {
  std::vector<std::string> tokens;
  if (names_no_token(value)) return tokens;
  for (const std::string& text : value.texts()) tokens.push_back(checked_token(text, value));
  return tokens;
}

// There may be thousands of tokens, so a checkpoint holds only a digest.
std::string digest_unless_empty(const Json& tokens) {
  return tokens.empty() ? "" : to_hex(sha256(tokens.dump()));
}

}  // namespace

void read_tokens(Config& config, const ConfigValue& value) {
  config.vocabulary.changes.tokens = checked_tokens(value);
}

void read_special_tokens(Config& config, const ConfigValue& value) {
  TokenChanges& changes = config.vocabulary.changes;
  for (const auto& [name, token] : value.members()) {
    if (names_no_token(token)) continue;
    if (name == "additional_special_tokens") {
      changes.additional_special = checked_tokens(token);
    } else if (is_among(name, {"bos_token", "eos_token", "pad_token", "unk_token"})) {
      changes.named[name] = checked_token(token.text(), token);
    } else {
      throw UnsupportedKey(
          token.key(),
          "use bos_token, eos_token, pad_token or unk_token, or the list additional_special_tokens");
    }
  }
}

void read_token_overrides(Config& config, const ConfigValue& value) {
  for (const auto& [name, token] : value.members()) {
    const int64_t id = ConfigValue("each key of " + value.key(), YAML::Node(name))
                           .integer(0, std::numeric_limits<int32_t>::max());
    config.vocabulary.changes.overrides[static_cast<int32_t>(id)] = checked_token(token.text(), token);
  }
}

std::string record_tokens(const Config& config) {
  return digest_unless_empty(config.vocabulary.changes.tokens);
}

std::string record_token_overrides(const Config& config) {
  return digest_unless_empty(config.vocabulary.changes.overrides);
}

}  // namespace zrun
