#include "data/tokenizer/tokenizer_json.h"

#include <algorithm>

#include "core/text.h"
#include "data/tokenizer/byte_pair_encoder.h"

namespace zrun {
namespace {

constexpr auto small_parts =
    std::to_array<std::string_view>({"truncation", "padding", "added_tokens", "normalizer", "pre_tokenizer"});

// Returns the raw text of some members of a JSON object. It stops after the last of them, and validates
// nothing.
std::map<std::string_view, std::string_view> skim_members(std::string_view object,
                                                          std::span<const std::string_view> names) {
  std::map<std::string_view, std::string_view> members;
  std::string_view last_string;
  std::string_view key;
  size_t value_begin = 0;
  int64_t depth = 0;
  for (size_t at = 0; at < object.size() && members.size() < names.size(); ++at) {
    const char letter = object[at];
    if (letter == '"') {
      const size_t end = closing_quote(object, at);
      last_string = object.substr(at + 1, end - at - 1);
      at = end;
    } else if (depth == 1 && letter == ':') {
      key = last_string;
      value_begin = at + 1;
    } else if (depth == 1 && (letter == ',' || letter == '}') && std::ranges::count(names, key) > 0) {
      members[key] = trim(object.substr(value_begin, at - value_begin));
    }
    if (letter == '{' || letter == '[') ++depth;
    if (letter == '}' || letter == ']') --depth;
  }
  return members;
}

// Empty if the object lacks it.
std::string_view skim_member(std::string_view object, std::string_view name) {
  return skim_members(object, {&name, 1})[name];
}

}  // namespace

DeclaredToken DeclaredToken::parse(const Json& token, bool is_special, const std::string& origin) {
  if (token.is_string()) return {.content = token, .normalized = !is_special, .special = is_special};
  const JsonFields fields(token, origin);
  const bool special = is_special || fields.flag_or("special", false);
  return {.content = fields.text("content"),
          .single_word = fields.flag_or("single_word", false),
          .lstrip = fields.flag_or("lstrip", false),
          .rstrip = fields.flag_or("rstrip", false),
          .normalized = fields.flag_or("normalized", !special),
          .special = special};
}

Json DeclaredToken::json() const {
  return {{"content", content}, {"single_word", single_word}, {"lstrip", lstrip},
          {"rstrip", rstrip},   {"normalized", normalized},   {"special", special}};
}

TokenizerJson::TokenizerJson(const TokenizerFolder& folder) : origin_(folder.origin(tokenizer_json_name)) {
  std::optional<std::string> text = folder.text(tokenizer_json_name);
  if (!text) {
    throw InputError(
        "{} is missing, and text needs it; add it to the model's folder or use a pre-tokenized dataset",
        origin_);
  }
  text_ = std::move(*text);
  auto members = skim_members(text_, small_parts);
  if (members.empty()) JsonFields(parse_json(text_, origin_), origin_).required("model");
  for (const std::string_view name : small_parts) parts_[name] = parse_part(members[name]);

  const JsonFields parts(parts_, origin_);
  if (!parts.has("added_tokens")) return;
  const std::string place = origin_ + ": added_tokens";
  for (const Json& entry : parts.array("added_tokens")) {
    const JsonFields fields(entry, place);
    if (fields.text("content").empty()) continue;
    const auto id = static_cast<int32_t>(fields.integer("id", 0, max_token_id));
    added_index_[fields.text("content")] = added_.size();
    added_.push_back({id, DeclaredToken::parse(entry, false, place)});
    next_added_id_ = std::max(next_added_id_, id + 1);
  }
}

Json TokenizerJson::parse_part(std::string_view text) const {
  try {
    return text.empty() ? Json() : parse_json(text, origin_);
  } catch (const InputError&) {
    parse_json(text_, origin_);  // Its error counts lines from the start of the file.
    throw;
  }
}

std::string TokenizerJson::text() const {
  Json replaced = replaced_parts_;
  if (has_changed_tokens_) {
    for (const auto& [id, token] : added_) replaced["added_tokens"].emplace_back(token.json())["id"] = id;
  }
  std::string text = text_;
  for (const auto& [name, value] : replaced.items()) {
    if (const std::string_view old = skim_member(text, name); old.empty()) {
      text.insert(text.find('{') + 1, fmt::format("\"{}\": {},", name, value.dump(2)));
    } else {
      text.replace(old.data() - text.data(), old.size(), value.dump(2));
    }
  }
  return text;
}

void TokenizerJson::replace_part(std::string_view name, const Json& value) {
  if (part(name) != value) replaced_parts_[name] = parts_[name] = value;
}

Json TokenizerJson::model_option(std::string_view name) const {
  return parse_part(skim_member(skim_member(text_, "model"), name));
}

const Json& TokenizerJson::vocabulary() {
  if (!vocabulary_) vocabulary_ = model_option("vocab");
  if (!vocabulary_->is_object()) {
    const Json file = parse_json(text_, origin_);
    JsonFields(file, origin_)
        .object("model")
        .refuse_unsupported("type", "zrun supports only plain BPE; use a pre-tokenized dataset");
  }
  return *vocabulary_;
}

const TokenizerJson::Entry* TokenizerJson::find_added(const std::string& content) const {
  const auto index = added_index_.find(content);
  return index == added_index_.end() ? nullptr : &added_[index->second];
}

std::optional<int32_t> TokenizerJson::find_token(const std::string& content) {
  if (const Entry* added = find_added(content)) return added->id;
  const JsonFields ids(vocabulary(), origin_ + ": model: vocab");
  if (!ids.has(content)) return std::nullopt;
  return static_cast<int32_t>(ids.integer(content, 0, max_token_id));
}

int64_t TokenizerJson::end_of_ids() {
  int64_t end = std::max(end_of_added_ids(), vocabulary_size());
  for (const Json& id : vocabulary()) {
    if (id.is_number_unsigned() && id <= max_token_id) end = std::max(end, id.get<int64_t>() + 1);
  }
  return end;
}

void TokenizerJson::rename_tokens(const std::map<std::string, std::string>& new_by_old) {
  added_index_.clear();
  for (size_t index = 0; index < added_.size(); ++index) {
    std::string& content = added_[index].token.content;
    if (new_by_old.contains(content)) content = new_by_old.at(content);
    added_index_[content] = index;
  }
  has_changed_tokens_ = true;

  Json ids = vocabulary();
  Json moved = Json::object();
  for (const auto& [old_text, new_text] : new_by_old) {
    if (!ids.contains(old_text)) continue;
    moved[new_text] = ids[old_text];
    ids.erase(old_text);
  }
  if (moved.empty()) return;
  ids.update(moved);
  const std::string_view old = skim_member(skim_member(text_, "model"), "vocab");
  text_.replace(old.data() - text_.data(), old.size(), ids.dump(2));
  vocabulary_ = std::move(ids);
}

void TokenizerJson::add_token(const DeclaredToken& token) {
  if (token.content.empty()) return;
  if (find_added(token.content) != nullptr) return replace_token(token.content, token);
  const int32_t id =
      find_token(token.content).value_or(std::max(next_added_id_, static_cast<int32_t>(vocabulary_size())));
  next_added_id_ = std::max(next_added_id_, id + 1);
  added_index_[token.content] = added_.size();
  added_.push_back({id, token});
  has_changed_tokens_ = true;
}

void TokenizerJson::replace_token(const std::string& content, const DeclaredToken& token) {
  const size_t index = added_index_.at(content);
  if (added_[index].token == token) return;
  added_index_.erase(content);
  added_index_[token.content] = index;
  added_[index].token = token;
  has_changed_tokens_ = true;
}

}  // namespace zrun
