#include "data/tokenizer.h"

#include "core/hash.h"
#include "core/text.h"
#include "core/text_file.h"

namespace zrun {
namespace {

constexpr int64_t max_file_bytes = 256 * mebi;

Json read_end_token(const Path& folder) {
  for (const auto& [name, key] : {std::pair{"tokenizer_config.json", "eos_token"},
                                  {"special_tokens_map.json", "eos_token"},
                                  {"config.json", "eos_token_id"}}) {
    if (!local_files().exists(folder / name)) continue;
    Json token = read_json_object(folder / name, max_file_bytes).value(key, Json());
    if (token.is_object()) token = token.value("content", Json());
    if (token.is_array()) token = token.empty() ? Json() : Json(token[0]);
    if (!token.is_null()) return token;
  }
  return {};
}

}  // namespace

TokenizerFiles TokenizerFiles::read(const Path& model_folder) {
  const Path path = model_folder / "tokenizer.json";
  if (!local_files().exists(path)) {
    throw InputError(
        "{} is missing, and text needs it; add it to the model's folder or use a pre-tokenized dataset",
        path.string());
  }
  return {path, read_text_file(path, max_file_bytes), read_end_token(model_folder)};
}

std::string TokenizerFiles::sha256() const { return zrun::sha256(zrun::sha256(json) + end_token.dump()); }

Tokenizer::Tokenizer(const TokenizerFiles& files)
    : Tokenizer(files, JsonFields(parse_json(files.json, files.path.string()), files.path.string())) {}

Tokenizer::Tokenizer(const TokenizerFiles& files, const JsonFields& fields)
    : pre_tokenizer_(fields), normalizer_(fields), model_(fields.object("model")) {
  for (const auto& [bytes, id] : model_.vocabulary()) set_spelling(id, bytes);
  if (fields.has("added_tokens")) read_added_tokens(fields);
  if (fields.has("post_processor")) {
    for_each_step(fields.object("post_processor"), "processors", [&](const JsonFields& step) {
      if (step.text("type") == "TemplateProcessing") {
        read_template(step);
      } else if (step.text("type") != "ByteLevel") {
        step.refuse_unsupported("type",
                                "zrun has ByteLevel and TemplateProcessing; use a pre-tokenized dataset");
      }
    });
  }
  end_token_ = find_end_token(files);
}

void Tokenizer::set_spelling(int32_t id, const std::string& bytes) {
  if (id >= std::ssize(spellings_)) spellings_.resize(id + 1);
  spellings_[id] = bytes;
}

void Tokenizer::read_added_tokens(const JsonFields& fields) {
  for (const Json& entry : fields.array("added_tokens")) {
    const JsonFields added(entry, fields.origin() + ": added_tokens");
    AddedToken token{.content = added.text("content"),
                     .id = static_cast<int32_t>(added.integer("id", 0, max_token_id)),
                     .single_word = added.flag_or("single_word", false),
                     .strips_left = added.flag_or("lstrip", false),
                     .strips_right = added.flag_or("rstrip", false)};
    set_spelling(token.id, token.content);
    const bool normalized = added.flag_or("normalized", !added.flag_or("special", false));
    if (normalized) token.content = normalizer_.normalize(token.content);
    (normalized ? normalized_tokens_ : raw_tokens_).add(std::move(token));
  }
}

void Tokenizer::read_template(const JsonFields& step) {
  std::vector<int32_t> before;
  bool after_text = false;
  for (const Json& entry : step.array("single")) {
    const JsonFields piece(entry, step.origin());
    if (piece.has("Sequence")) {
      after_text = true;
      continue;
    }
    const JsonFields token = step.object("special_tokens").object(piece.object("SpecialToken").text("id"));
    for (const Json& id : token.array("ids")) {
      if (!id.is_number_unsigned() || id.get<uint64_t>() > max_token_id) {
        token.reject("ids", "a list of token ids");
      }
      (after_text ? suffix_ : before).push_back(id.get<int32_t>());
    }
  }
  prefix_.insert(prefix_.begin(), before.begin(), before.end());
}

int32_t Tokenizer::find_end_token(const TokenizerFiles& files) const {
  const Json& token = files.end_token;
  if (token.is_number_unsigned() && token.get<uint64_t>() < spellings_.size()) return token.get<int32_t>();
  if (token.is_string()) {
    const auto found = std::ranges::find(spellings_, token.get_ref<const std::string&>());
    if (found != spellings_.end()) return static_cast<int32_t>(found - spellings_.begin());
  }
  throw InputError("{} has no end-of-text token{}; set eos_token in tokenizer_config.json",
                   files.path.string(), token.is_null() ? "" : " " + describe(token));
}

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& ids) {
  raw_tokens_.split(text, ids, [&](std::string_view raw) {
    normalized_tokens_.split(normalizer_.normalize(raw), ids, [&](std::string_view plain) {
      pre_tokenizer_.split(plain, [&](std::string_view word) { model_.encode(word, ids); });
    });
  });
}

std::string_view Tokenizer::spelling(int32_t id) const {
  return id >= 0 && id < std::ssize(spellings_) ? std::string_view(spellings_[id]) : std::string_view();
}

}  // namespace zrun
