#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/file_system.h"

namespace zrun {

using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;  // For output that people read.

constexpr int max_json_depth = 64;

// `origin` starts any error message: a file, or a file and line.
Json parse_json(std::string_view text, std::string_view origin);

// Keeps the order of keys, and refuses an object with more than `most_keys`.
OrderedJson parse_ordered_json(std::string_view text, std::string_view origin, int64_t most_keys = gibi);

Json read_json_object(const Path& path, int64_t limit_bytes);
void require_json_object(const Json& value, std::string_view origin);

// For scanning JSON without parsing it: the offset of the quote that closes the string that opens at
// `opening`. It is at least text.size() if the string never ends.
size_t closing_quote(std::string_view text, size_t opening);

// Formats a value for an error message, and shortens it if it is long.
std::string describe(const Json& value);

// Typed access to an object's members, with errors that name the file and the key. Null counts as absent.
class JsonFields {
 public:
  JsonFields(const Json& object, std::string origin);

  const std::string& origin() const { return origin_; }
  bool has(std::string_view key) const { return !optional(key).is_null(); }
  bool mentions(std::string_view key) const { return object_->contains(key); }  // Even as null.
  const Json& optional(std::string_view key) const;
  const Json& required(std::string_view key) const;

  JsonFields object(std::string_view key) const;
  const Json& array(std::string_view key) const;
  std::string text(std::string_view key) const;
  std::string text_or(std::string_view key, std::string_view fallback) const;
  bool flag_or(std::string_view key, bool fallback) const;
  double positive(std::string_view key) const;
  double positive_or(std::string_view key, double fallback) const;
  int64_t integer(std::string_view key, int64_t least, int64_t most) const;
  int64_t integer_or(std::string_view key, int64_t least, int64_t most, int64_t fallback) const;
  // A dropout probability: at least 0 and below 1.
  double probability_or(std::string_view key, double fallback) const;
  // These two read a list. As in Hugging Face's configs, one value stands for a list of one, and an absent
  // key for an empty list.
  std::vector<std::string> texts(std::string_view key) const;
  std::vector<int64_t> indices(std::string_view key, int64_t most) const;

  [[noreturn]] void reject(std::string_view key, std::string_view wanted) const;
  [[noreturn]] void refuse_unsupported(std::string_view key, std::string_view supported) const;

 private:
  const Json* object_;
  std::string origin_;
};

}  // namespace zrun
