#include "data/tokenizer/detokenizer.h"

#include <fmt/ranges.h>

#include <charconv>

#include "data/tokenizer/byte_alphabet.h"
#include "data/tokenizer/tokenizer_step.h"

namespace zrun {
namespace {
namespace decoding {

using Pieces = std::vector<std::string>;

constexpr std::string_view replacement_character = "\xef\xbf\xbd";
// Bounds how much longer than its tokens a text can become.
constexpr size_t most_added_bytes = 4;
constexpr size_t most_steps = 8;

std::string joined(const Pieces& pieces, std::string_view separator = "") {
  return fmt::to_string(fmt::join(pieces, separator));
}

// The JSON writer puts U+FFFD for each maximal ill-formed sequence, as Rust does.
std::string as_utf8(const std::string& bytes) {
  if (!find_invalid_utf8(bytes)) return bytes;
  return Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace));
}

// A token with a character from outside the alphabet, as an added one may have, stands for itself.
std::string bytes_of_token(const std::string& token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const CodePoint character = first_code_point(rest);
    const int byte = byte_of_character(character.value);
    if (byte < 0) return token;
    bytes += static_cast<char>(byte);
    rest.remove_prefix(character.bytes);
  }
  return bytes;
}

void decode_byte_level(Pieces& pieces, bool /*continues_text*/) {
  std::string bytes;
  for (const std::string& piece : pieces) bytes += bytes_of_token(piece);
  pieces = {as_utf8(bytes)};
}

// The byte of a token such as <0x0A>.
std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return std::nullopt;
  const std::string_view digits = token.substr(3, 2);
  uint8_t byte = 0;
  if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) return std::nullopt;
  return static_cast<char>(byte);
}

// A run of byte tokens that is not UTF-8 as a whole becomes one U+FFFD for each byte.
void decode_fallback_bytes(Pieces& pieces, bool /*continues_text*/) {
  Pieces result;
  std::string run;
  const auto end_run = [&] {
    if (find_invalid_utf8(run)) {
      result.insert(result.end(), run.size(), std::string(replacement_character));
    } else if (!run.empty()) {
      result.push_back(run);
    }
    run.clear();
  };
  for (std::string& piece : pieces) {
    if (const std::optional<char> byte = fallback_byte(piece)) {
      run += *byte;
    } else {
      end_run();
      result.push_back(std::move(piece));
    }
  }
  end_run();
  pieces = std::move(result);
}

void strip(std::string& piece, const std::string& character, int64_t leading, int64_t trailing) {
  std::string_view rest = piece;
  for (; leading > 0 && rest.starts_with(character); --leading) rest.remove_prefix(character.size());
  for (; trailing > 0 && rest.ends_with(character); --trailing) rest.remove_suffix(character.size());
  piece = std::string(rest);
}

}  // namespace decoding
}  // namespace

Detokenizer::Detokenizer(const TokenizerFiles& files) {
  const Json file = parse_json(files.json, files.path.string());
  const JsonFields fields(file, files.path.string());
  const JsonFields model = fields.object("model");
  const JsonFields vocabulary = model.object("vocab");
  for (const auto& entry : model.required("vocab").items()) {
    tokens_[static_cast<int32_t>(vocabulary.integer(entry.key(), 0, max_token_id))] = entry.key();
  }
  if (fields.has("added_tokens")) {
    std::vector<int32_t> special_ids;
    for (const Json& entry : fields.array("added_tokens")) {
      const JsonFields added(entry, fields.origin() + ": added_tokens");
      const auto id = static_cast<int32_t>(added.integer("id", 0, max_token_id));
      tokens_[id] = added.text("content");
      if (added.flag_or("special", false)) special_ids.push_back(id);
    }
    for (const int32_t id : special_ids) tokens_.erase(id);
  }
  has_decoder_ = fields.has("decoder");
  for (const JsonFields& step : steps_of(fields, "decoder", "decoders")) add_step(step);
}

void Detokenizer::add_metaspace_step(const JsonFields& step) {
  const bool has_prefix =
      step.flag_or("add_prefix_space", true) && step.text_or("prepend_scheme", "always") != "never";
  steps_.emplace_back(
      [mark = one_character(step, "replacement"), has_prefix](Pieces& pieces, bool continues_text) {
        // The library drops every mark of the first token, and not only a leading one.
        bool drops_marks = has_prefix && !continues_text;
        for (std::string& piece : pieces) {
          piece = replace_all(piece, mark, std::exchange(drops_marks, false) ? "" : " ");
        }
      });
}

void Detokenizer::add_step(const JsonFields& step) {
  if (steps_.size() == decoding::most_steps) {
    throw InputError("{}: more than {} steps", step.origin(), decoding::most_steps);
  }
  const std::string type = step.text("type");
  if (type == "ByteLevel") {
    may_rewrite_text_ |= std::exchange(joins_pieces_, true);
    steps_.emplace_back(decoding::decode_byte_level);
  } else if (type == "ByteFallback") {
    may_rewrite_text_ |= joins_pieces_;
    steps_.emplace_back(decoding::decode_fallback_bytes);
  } else if (type == "Fuse") {
    joins_pieces_ = true;
    steps_.emplace_back([](Pieces& pieces, bool) { pieces = {decoding::joined(pieces)}; });
  } else if (type == "Replace") {
    const std::string from = step.object("pattern").text_or("String", "");
    const std::string to = step.text("content");
    if (from.empty()) step.refuse_unsupported("pattern", "zrun replaces only a String");
    if (to.size() > from.size() + decoding::most_added_bytes) step.reject("content", "a shorter text");
    may_rewrite_text_ |= joins_pieces_ && first_code_point(from).bytes < from.size();
    steps_.emplace_back([from, to](Pieces& pieces, bool) {
      for (std::string& piece : pieces) piece = replace_all(piece, from, to);
    });
  } else if (type == "Strip") {
    const int64_t trailing = step.integer_or("stop", 0, gibi, 0);
    steps_.emplace_back([character = one_character(step, "content"),
                         leading = step.integer_or("start", 0, gibi, 0), trailing,
                         is_joined = joins_pieces_](Pieces& pieces, bool continues_text) {
      for (std::string& piece : pieces) {
        decoding::strip(piece, character, is_joined && continues_text ? 0 : leading, trailing);
      }
    });
  } else if (type == "Metaspace") {
    add_metaspace_step(step);
  } else {
    step.refuse_unsupported("type",
                            "zrun supports ByteLevel, ByteFallback, Fuse, Metaspace, Replace and Strip");
  }
}

Detokenizer::Pieces Detokenizer::pieces_of(std::span<const int32_t> ids) const {
  Pieces pieces;
  for (const int32_t id : ids) {
    if (const auto token = tokens_.find(id); token != tokens_.end()) pieces.push_back(token->second);
  }
  return pieces;
}

std::string Detokenizer::run_steps(Pieces pieces, bool continues_text) const {
  if (!has_decoder_) {
    return (continues_text && !pieces.empty() ? " " : "") + decoding::joined(pieces, " ");
  }
  for (const Step& step : steps_) step(pieces, continues_text);
  return decoding::joined(pieces);
}

std::string Detokenizer::decode(std::span<const int32_t> ids, bool continues_text) const {
  return run_steps(pieces_of(ids), continues_text);
}

// Only the last bytes are unsettled: further ones may complete their character, or make their run invalid.
std::string Detokenizer::decode_settled(std::span<const int32_t> ids, bool continues_text) const {
  if (may_rewrite_text_) return "";
  Pieces pieces = pieces_of(ids);
  while (!pieces.empty() && decoding::fallback_byte(pieces.back())) pieces.pop_back();
  std::string text = run_steps(std::move(pieces), continues_text);
  decoding::strip(text, std::string(decoding::replacement_character), 0, 1);
  return text;
}

}  // namespace zrun
