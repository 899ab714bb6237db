#include "data/tokenizer/tokenizer.h"

#include "core/hash.h"
#include "core/text.h"
#include "data/tokenizer/added_tokens.h"
#include "data/tokenizer/normalizer.h"
#include "data/tokenizer/pre_tokenizer.h"
#include "data/tokenizer/tokenizer_definition.h"

namespace zrun {
namespace {

// A search for added tokens may read this far from each byte of a text.
constexpr size_t longest_added_token_bytes = kibi;
constexpr size_t most_template_tokens = 256;

Json end_token_of(const TokenizerConfig& config) {
  if (const std::optional<std::string> named = config.named_token("eos_token")) return *named;
  const Json ids = config.model.value("eos_token_id", Json());
  return ids.empty() ? Json() : ids.front();
}

}  // namespace

TokenizerFiles TokenizerFiles::read(const Path& model_folder, const TokenChanges& changes) {
  TokenizerDefinition definition({model_folder});
  definition.apply(changes);
  return of(definition);
}

TokenizerFiles TokenizerFiles::of(const TokenizerDefinition& definition) {
  TokenizerFiles files{definition.json.origin(), definition.json.text(), end_token_of(definition.config),
                       definition.config.is_set("split_special_tokens")};
  for (const auto& [name, token] : definition.config.named_tokens) files.named_tokens[name] = token.content;
  return files;
}

std::string TokenizerFiles::sha256() const {
  return zrun::sha256(zrun::sha256(json) + end_token.dump() + (splits_special_tokens ? " split" : ""));
}

struct Tokenizer::Tables {
  Tables(const TokenizerFiles& files, const JsonFields& fields);

  void read_added_tokens(const JsonFields& fields, bool splits_special_tokens);
  void read_post_processor(const JsonFields& fields);
  void read_template(const JsonFields& step);
  std::optional<int32_t> find_token(std::string_view content) const;
  std::optional<int32_t> find_end_token(const Json& token) const;
  void encode(std::string_view text, PieceStart start, BytePairEncoder::Workspace& workspace,
              std::vector<int32_t>& ids, std::optional<int32_t> run_mark = {}) const;

  Normalizer normalizer;
  PreTokenizer pre_tokenizer;
  BytePairEncoder model;
  AddedTokens raw_tokens;
  AddedTokens normalized_tokens;
  BytePairEncoder::Vocabulary added_ids;
  size_t longest_added_bytes = 0;
  std::unordered_map<int32_t, std::string> spellings;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  int32_t end_token = 0;
};

Tokenizer::Tables::Tables(const TokenizerFiles& files, const JsonFields& fields)
    : normalizer(fields),
      pre_tokenizer(fields, !normalizer.empty()),
      model(fields.object("model"), pre_tokenizer.is_byte_level() ? BytePairEncoder::Letters::bytes
                                                                  : BytePairEncoder::Letters::characters) {
  spellings.reserve(model.vocabulary().size());
  for (const auto& [token, id] : model.vocabulary()) {
    if (std::optional<std::string> text = model.text_of(token)) spellings[id] = std::move(*text);
  }
  if (fields.has("added_tokens")) read_added_tokens(fields, files.splits_special_tokens);
  read_post_processor(fields);
  const std::optional<int32_t> end = find_end_token(files.end_token);
  if (!end) {
    throw InputError("{} has no end-of-text token{}; set eos_token in tokenizer_config.json",
                     files.path.string(), files.end_token.is_null() ? "" : " " + describe(files.end_token));
  }
  end_token = *end;
}

void Tokenizer::Tables::read_added_tokens(const JsonFields& fields, bool splits_special_tokens) {
  auto next_id = static_cast<int32_t>(model.vocabulary().size());
  for (const Json& entry : fields.array("added_tokens")) {
    const JsonFields added(entry, fields.origin() + ": added_tokens");
    const std::string content = added.text("content");
    if (content.empty()) continue;
    const bool special = added.flag_or("special", false);
    const bool normalized = added.flag_or("normalized", !special);
    const AddedToken token{.content = normalized ? normalizer.normalize(content, PieceStart::text) : content,
                           .id = static_cast<int32_t>(added.integer("id", 0, max_token_id)),
                           .single_word = added.flag_or("single_word", false),
                           .strips_left = added.flag_or("lstrip", false),
                           .strips_right = added.flag_or("rstrip", false),
                           .stays_text = special && splits_special_tokens};
    if (token.content.empty() || token.content.size() > longest_added_token_bytes) {
      added.reject("content",
                   fmt::format("1 to {} bytes long once it is normalized", longest_added_token_bytes));
    }

    // The library numbers added tokens itself, whatever the file says.
    const std::optional<int32_t> known = find_token(content);
    if (const int32_t id = known ? *known : next_id++; id != token.id) {
      throw InputError(
          "{}: {} has id {}, but the tokenizers library gives it {}; load and save the file with that "
          "library",
          added.origin(), in_quotes(content), token.id, id);
    }
    const bool is_new = added_ids.emplace(content, token.id).second;
    if (!is_new || !(normalized ? normalized_tokens : raw_tokens).add(token)) {
      throw InputError("{}: {} matches the same text as an earlier token; remove one of them", added.origin(),
                       in_quotes(content));
    }
    longest_added_bytes = std::max({longest_added_bytes, content.size(), token.content.size()});
    spellings[token.id] = pre_tokenizer.is_byte_level() ? content : model.text_of(content).value_or(content);
  }
}

void Tokenizer::Tables::read_post_processor(const JsonFields& fields) {
  bool has_template = false;
  for (const JsonFields& step : steps_of(fields, "post_processor", "processors")) {
    if (step.text("type") == "ByteLevel") continue;
    if (step.text("type") != "TemplateProcessing" || std::exchange(has_template, true)) {
      step.refuse_unsupported(
          "type", "zrun supports ByteLevel and one TemplateProcessing; use a pre-tokenized dataset");
    }
    read_template(step);
  }
}

void Tokenizer::Tables::read_template(const JsonFields& step) {
  const std::string wanted = fmt::format("the sequence A once, among up to {} tokens", most_template_tokens);
  bool after_text = false;
  for (const Json& entry : step.array("single")) {
    const JsonFields piece(entry, step.origin());
    if (piece.has("Sequence")) {
      if (std::exchange(after_text, true) || piece.object("Sequence").text_or("id", "A") != "A") {
        step.reject("single", wanted);
      }
      continue;
    }
    const JsonFields token = step.object("special_tokens").object(piece.object("SpecialToken").text("id"));
    for (const Json& id : token.array("ids")) {
      if (!id.is_number_unsigned() || id.get<uint64_t>() > max_token_id) {
        token.reject("ids", "a list of token ids");
      }
      (after_text ? suffix : prefix).push_back(id.get<int32_t>());
    }
    if (prefix.size() + suffix.size() > most_template_tokens) step.reject("single", wanted);
  }
  if (!after_text) step.reject("single", wanted);
}

std::optional<int32_t> Tokenizer::Tables::find_token(std::string_view content) const {
  const auto added = added_ids.find(content);
  return added != added_ids.end() ? added->second : model.find(content);
}

std::optional<int32_t> Tokenizer::Tables::find_end_token(const Json& token) const {
  if (token.is_number_unsigned()) {
    const auto reaches = [&](const auto& entry) {
      return std::cmp_greater_equal(entry.first, token.get<uint64_t>());
    };
    return std::ranges::any_of(spellings, reaches) ? std::optional(token.get<int32_t>()) : std::nullopt;
  }
  if (!token.is_string()) return std::nullopt;
  const auto& content = token.get_ref<const std::string&>();
  if (!pre_tokenizer.is_byte_level() || added_ids.contains(content)) return find_token(content);
  // A byte-level vocabulary has an alphabet of its own, and the token is named in plain text.
  std::optional<int32_t> lowest;
  for (const auto& [id, text] : spellings) {
    if (text == content) lowest = std::min(id, lowest.value_or(id));
  }
  return lowest;
}

void Tokenizer::Tables::encode(std::string_view text, PieceStart start, BytePairEncoder::Workspace& workspace,
                               std::vector<int32_t>& ids, std::optional<int32_t> run_mark) const {
  const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
    model.encode(word, workspace, ids, run_mark);
  };
  raw_tokens.split(text, ids, [&](std::string_view raw) {
    const PieceStart raw_start = raw.data() == text.data() ? start : PieceStart::inside;
    const std::string normalized = normalizer.normalize(raw, raw_start);
    normalized_tokens.split(normalized, ids, [&](std::string_view plain) {
      pre_tokenizer.split(plain, plain.data() == normalized.data() ? raw_start : PieceStart::inside,
                          encode_word);
    });
  });
}

Tokenizer::Tokenizer(const TokenizerFiles& files)
    : tables_(std::make_shared<const Tables>(
          files, JsonFields(parse_json(files.json, files.path.string()), files.path.string()))) {}

bool Tokenizer::can_read(const TokenizerFiles& files) {
  try {
    const Tokenizer tokenizer(files);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

void Tokenizer::encode(std::string_view text, std::vector<int32_t>& ids) {
  tables_->encode(text, PieceStart::text, workspace_, ids);
}

void Tokenizer::encode_after_cut(std::string_view text, std::vector<int32_t>& ids) {
  tables_->encode(text, PieceStart::cut, workspace_, ids);
}

size_t Tokenizer::cut_context_bytes() const { return 512 + tables_->longest_added_bytes; }

// Tokenizers bring their own patterns and added tokens, so a cut is tried on the text around it. Equal ids
// would not do: inside a run, they can depend on letters at any distance. So the runs must be equal too.
bool Tokenizer::can_cut(std::string_view text, size_t offset) {
  constexpr int32_t run_mark = -1;
  const size_t context_bytes = cut_context_bytes();
  expect(offset >= context_bytes && offset + context_bytes <= text.size(), "text around a cut");
  const size_t begin = character_start(text, offset - context_bytes);
  const size_t end = character_start(text, offset + context_bytes);
  std::vector<int32_t> whole;
  std::vector<int32_t> halves;
  tables_->encode(text.substr(begin, end - begin), PieceStart::cut, workspace_, whole, run_mark);
  tables_->encode(text.substr(begin, offset - begin), PieceStart::cut, workspace_, halves, run_mark);
  tables_->encode(text.substr(offset, end - offset), PieceStart::cut, workspace_, halves, run_mark);
  return whole == halves;
}

const std::vector<int32_t>& Tokenizer::prefix() const { return tables_->prefix; }
const std::vector<int32_t>& Tokenizer::suffix() const { return tables_->suffix; }
int32_t Tokenizer::end_token() const { return tables_->end_token; }

std::optional<int32_t> Tokenizer::find_token(std::string_view content) const {
  return tables_->find_token(content);
}

bool Tokenizer::is_added(int32_t id) const {
  return std::ranges::any_of(tables_->added_ids, [&](const auto& token) { return token.second == id; });
}

std::string_view Tokenizer::spelling(int32_t id) const {
  const auto entry = tables_->spellings.find(id);
  return entry == tables_->spellings.end() ? std::string_view() : entry->second;
}

}  // namespace zrun
