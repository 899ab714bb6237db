#include "data/tokenizer/byte_pair_encoder.h"

#include <algorithm>
#include <charconv>

#include "data/tokenizer/byte_alphabet.h"

namespace zrun {
namespace {

constexpr int letter_pair_hash_bits = 20;
constexpr size_t most_remembered_runs = size_t{1} << 15;

size_t letter_pair_hash(int32_t left, int32_t right) {
  return (pair_key(left, right) * 0x9e3779b97f4a7c15U) >> (64 - letter_pair_hash_bits);
}

std::string fallback_token(unsigned byte) { return fmt::format("<0x{:02X}>", byte); }

// Older files spell a merge "a b", newer ones ["a", "b"].
std::optional<std::pair<std::string_view, std::string_view>> merge_parts(const Json& merge) {
  const auto view = [](const Json& text) { return std::string_view(text.get_ref<const std::string&>()); };
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::pair{view(merge[0]), view(merge[1])};
  }
  if (!merge.is_string()) return std::nullopt;
  const size_t space = view(merge).find(' ');
  if (space == std::string_view::npos) return std::nullopt;
  return std::pair{view(merge).substr(0, space), view(merge).substr(space + 1)};
}

}  // namespace

BytePairEncoder::BytePairEncoder(const JsonFields& model, Letters letters)
    : letters_(letters),
      fuses_unknown_(model.flag_or("fuse_unk", false)),
      joined_pairs_(size_t{1} << letter_pair_hash_bits) {
  constexpr std::string_view way_out = "zrun supports only plain BPE; use a pre-tokenized dataset";
  if (model.text_or("type", "BPE") != "BPE") model.refuse_unsupported("type", way_out);
  if (model.has("dropout") && model.required("dropout") != 0) model.refuse_unsupported("dropout", way_out);
  for (const std::string_view affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.text_or(affix, "").empty()) model.refuse_unsupported(affix, way_out);
  }
  read_vocabulary(model);
  read_fallbacks(model);
  read_merges(model);
}

void BytePairEncoder::read_vocabulary(const JsonFields& model) {
  const JsonFields fields = model.object("vocab");
  const auto& entries = model.required("vocab").get_ref<const Json::object_t&>();
  const bool whole_words_first = model.flag_or("ignore_merges", false);
  IntegerMap<bool> taken_ids;
  vocabulary_.reserve(entries.size());
  for (const auto& [token, value] : entries) {
    // Looking each key up again would take longer than all the rest, so that is left for the error.
    const bool valid = value.is_number_unsigned() && value.get<uint64_t>() <= max_token_id;
    const auto id =
        valid ? value.get<int32_t>() : static_cast<int32_t>(fields.integer(token, 0, max_token_id));
    vocabulary_.emplace(token, id);
    has_shared_ids_ |= taken_ids.find(id) != nullptr;
    taken_ids.set(id, true);
    if (token.empty()) continue;
    const CodePoint first = first_code_point(token);
    if (first.bytes == token.size() && letter_of(first.value) >= 0) {
      letter_ids_.set(letter_of(first.value), id);
    }
    if (!whole_words_first) continue;
    if (const auto text = letters_ == Letters::bytes ? text_of(token) : token) {
      whole_words_.emplace(*text, id);
    }
  }
}

void BytePairEncoder::read_fallbacks(const JsonFields& model) {
  if (model.has("unk_token")) unknown_token_ = model.text("unk_token");
  const bool falls_back = model.flag_or("byte_fallback", false);
  any_letter_can_end_a_run_ = true;
  for (unsigned byte = 0; byte < fallback_ids_.size(); ++byte) {
    if (letters_ == Letters::characters) {
      if (falls_back) fallback_ids_[byte] = find(fallback_token(byte));
      any_letter_can_end_a_run_ &= fallback_ids_[byte].has_value();
    } else if (letter_ids_.find(byte) == nullptr) {
      if (falls_back) {
        model.refuse_unsupported("byte_fallback",
                                 "zrun supports it only without ByteLevel; use a pre-tokenized dataset");
      }
      any_letter_can_end_a_run_ = false;
    }
  }
}

void BytePairEncoder::read_merges(const JsonFields& model) {
  for (const Json& entry : model.array("merges")) {
    const auto parts = merge_parts(entry);
    if (!parts) throw InputError("{}: the merge {} is not a pair of tokens", model.origin(), describe(entry));
    const auto id_of = [&](std::string_view token) {
      if (const std::optional<int32_t> id = find(token)) return *id;
      throw InputError("{}: the merge {} needs {}, which is not in the vocabulary", model.origin(),
                       describe(entry), in_quotes(token));
    };
    const auto [left, right] = *parts;
    const int32_t left_id = id_of(left);
    const int32_t right_id = id_of(right);
    merge_ranks_.set(pair_key(left_id, right_id), static_cast<int32_t>(merge_results_.size()));
    merge_results_.push_back(id_of(std::string(left).append(right)));

    // A byte's token is not spelled like the letter that it comes from.
    if (fallback_byte(left) || fallback_byte(right)) any_letter_can_end_a_run_ = false;
    if (left.empty() || right.empty()) continue;
    const int32_t last = first_code_point(left.substr(character_start(left, left.size() - 1))).value;
    joined_pairs_[letter_pair_hash(letter_of(last), letter_of(first_code_point(right).value))] = true;
  }
}

std::optional<int32_t> BytePairEncoder::find(std::string_view token) const {
  const auto entry = vocabulary_.find(token);
  return entry == vocabulary_.end() ? std::nullopt : std::optional(entry->second);
}

std::optional<char> BytePairEncoder::fallback_byte(std::string_view token) const {
  if (!token.starts_with("<0x")) return std::nullopt;
  uint8_t byte = 0;
  std::from_chars(token.data() + 3, token.data() + token.size(), byte, 16);
  if (!fallback_ids_[byte] || token != fallback_token(byte)) return std::nullopt;
  return static_cast<char>(byte);
}

std::optional<std::string> BytePairEncoder::text_of(std::string_view token) const {
  constexpr int32_t sentence_piece_space = 0x2581;
  if (const std::optional<char> byte = fallback_byte(token)) return std::string(1, *byte);
  std::string text;
  while (!token.empty()) {
    const CodePoint character = first_code_point(token);
    if (letters_ == Letters::characters) {
      text += character.value == sentence_piece_space ? " " : token.substr(0, character.bytes);
    } else if (const int32_t byte = letter_of(character.value); byte >= 0) {
      text += static_cast<char>(byte);
    } else {
      return std::nullopt;
    }
    token.remove_prefix(character.bytes);
  }
  return text;
}

// Negative for a character outside the alphabet.
int32_t BytePairEncoder::letter_of(int32_t character_in_token) const {
  return letters_ == Letters::characters ? character_in_token : byte_of_character(character_in_token);
}

inline CodePoint BytePairEncoder::first_letter(std::string_view text) const {
  const auto byte = static_cast<unsigned char>(text[0]);
  return byte < 0x80U || letters_ == Letters::bytes ? CodePoint{byte, 1} : first_code_point(text);
}

// A letter without a token may vanish or fuse with the next, and a shared id hides what a token is made of.
inline bool BytePairEncoder::stay_apart(int32_t left_letter, int32_t right_letter) const {
  if (joined_pairs_[letter_pair_hash(left_letter, right_letter)] || has_shared_ids_) return false;
  return any_letter_can_end_a_run_ ||
         (letter_ids_.find(left_letter) != nullptr && letter_ids_.find(right_letter) != nullptr);
}

void BytePairEncoder::encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids,
                             std::optional<int32_t> run_mark) const {
  if (const auto whole = whole_words_.find(word); whole != whole_words_.end()) {
    ids.push_back(whole->second);
    if (run_mark) ids.push_back(*run_mark);
    return;
  }
  if (workspace.remembered.empty()) workspace.remembered.resize(most_remembered_runs);
  while (!word.empty()) {
    auto [last, bytes] = first_letter(word);
    while (bytes < word.size()) {
      const CodePoint next = first_letter(word.substr(bytes));
      if (stay_apart(last, next.value)) break;
      last = next.value;
      bytes += next.bytes;
    }
    encode_run(word.substr(0, bytes), workspace, ids);
    if (run_mark) ids.push_back(*run_mark);
    word.remove_prefix(bytes);
  }
}

void BytePairEncoder::encode_run(std::string_view run, Workspace& workspace,
                                 std::vector<int32_t>& ids) const {
  auto& known = workspace.remembered[TextHash{}(run) % most_remembered_runs];
  if (run == std::string_view(known.text.data(), known.text_bytes)) {
    for (size_t i = 0; i < known.id_count; ++i) ids.push_back(known.ids[i]);
    return;
  }
  spell_out(run, workspace);
  merge(workspace);
  const size_t first = ids.size();
  const TokenChain& tokens = workspace.tokens;
  for (int32_t place = 0; place < tokens.places(); place = tokens.next(place)) {
    ids.push_back(tokens.id(place));
  }
  const auto merged = std::span(ids).subspan(first);
  if (run.size() > known.text.size() || merged.size() > known.ids.size()) return;
  known.text_bytes = static_cast<uint8_t>(run.size());
  known.id_count = static_cast<uint8_t>(merged.size());
  std::ranges::copy(run, known.text.begin());
  std::ranges::copy(merged, known.ids.begin());
}

// As in the library, an unknown token waits for the next letter that has a token, and so comes after the
// bytes of any letters between them.
void BytePairEncoder::spell_out(std::string_view run, Workspace& workspace) const {
  TokenChain& tokens = workspace.tokens;
  tokens.reset(run.size());
  const auto fallback_id = [&](char byte) { return fallback_ids_[static_cast<unsigned char>(byte)]; };
  std::optional<int32_t> waiting;
  while (!run.empty()) {
    const CodePoint letter = first_letter(run);
    const std::string_view bytes = run.substr(0, letter.bytes);
    run.remove_prefix(letter.bytes);
    if (const int32_t* id = letter.value < 0 ? nullptr : letter_ids_.find(letter.value)) {
      if (waiting) tokens.append(*waiting);
      waiting.reset();
      tokens.append(*id);
    } else if (std::ranges::all_of(bytes, [&](char byte) { return fallback_id(byte).has_value(); })) {
      for (const char byte : bytes) tokens.append(fallback_id(byte).value_or(0));
    } else if (unknown_token_) {
      if (waiting && !fuses_unknown_) tokens.append(*waiting);
      waiting = find(*unknown_token_);
      if (!waiting) {
        throw InputError("the tokenizer has no token for {}, and its unk_token {} is not in its vocabulary",
                         in_quotes(bytes), in_quotes(*unknown_token_));
      }
    }
  }
  if (waiting) tokens.append(*waiting);
}

void BytePairEncoder::merge(Workspace& workspace) const {
  TokenChain& tokens = workspace.tokens;
  MergeQueue& candidates = workspace.candidates;
  const auto offer = [&](int32_t left) {
    const int32_t right = tokens.next(left);
    const int32_t* rank =
        right < tokens.places() ? merge_ranks_.find(pair_key(tokens.id(left), tokens.id(right))) : nullptr;
    candidates.set(left, rank != nullptr ? *rank : MergeQueue::no_merge);
  };

  candidates.reset(tokens.places());
  for (int32_t left = 0; left < tokens.places(); ++left) offer(left);
  while (const std::optional<MergeQueue::Merge> first = candidates.first()) {
    const auto [left, rank] = *first;
    candidates.set(tokens.next(left), MergeQueue::no_merge);
    tokens.merge_with_next(left, merge_results_[rank]);
    if (left > 0) offer(tokens.previous(left));
    offer(left);
  }
  if (tokens.places() > mebi) candidates = {};  // Makes room for the ids of a very long run.
}

}  // namespace zrun
