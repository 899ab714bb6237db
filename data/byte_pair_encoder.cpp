#include "data/byte_pair_encoder.h"

#include <queue>

#include "core/text.h"

namespace zrun {
namespace {

// GPT-2's alphabet: a printable Latin-1 byte stands for itself, and the others are numbered from U+0100.
constexpr auto bytes_by_character = [] {
  std::array<int, 324> bytes{};
  bytes.fill(-1);
  size_t next_spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    bytes.at(printable ? byte : next_spare++) = byte;
  }
  return bytes;
}();

// Nothing for a token outside the alphabet, which no text can produce.
std::optional<std::string> raw_bytes(std::string_view token) {
  std::string bytes;
  while (!token.empty()) {
    const CodePoint character = first_code_point(token);
    if (character.value < 0 || character.value >= std::ssize(bytes_by_character) ||
        bytes_by_character[character.value] < 0) {
      return std::nullopt;
    }
    bytes += static_cast<char>(bytes_by_character[character.value]);
    token.remove_prefix(character.bytes);
  }
  return bytes;
}

uint64_t pair_key(int32_t left, int32_t right) {
  return (static_cast<uint64_t>(left) << 32) | static_cast<uint32_t>(right);
}

// Older files spell a merge "a b", newer ones ["a", "b"].
std::optional<std::pair<std::string, std::string>> merge_parts(const Json& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return std::pair{merge[0].get<std::string>(), merge[1].get<std::string>()};
  }
  if (!merge.is_string()) return std::nullopt;
  const auto& text = merge.get_ref<const std::string&>();
  const size_t space = text.find(' ');
  if (space == std::string::npos) return std::nullopt;
  return std::pair{text.substr(0, space), text.substr(space + 1)};
}

}  // namespace

BytePairEncoder::BytePairEncoder(const JsonFields& model)
    : whole_words_first_(model.flag_or("ignore_merges", false)) {
  constexpr std::string_view way_out = "zrun has plain byte-level BPE; use a pre-tokenized dataset";
  if (model.text_or("type", "BPE") != "BPE") model.refuse_unsupported("type", way_out);
  if (model.has("dropout") && model.required("dropout") != 0) model.refuse_unsupported("dropout", way_out);
  for (const std::string_view affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.text_or(affix, "").empty()) model.refuse_unsupported(affix, way_out);
  }

  const JsonFields ids = model.object("vocab");
  for (const auto& entry : model.required("vocab").items()) {
    const auto id = static_cast<int32_t>(ids.integer(entry.key(), 0, max_token_id));
    if (std::optional<std::string> bytes = raw_bytes(entry.key())) {
      if (bytes->size() == 1) byte_ids_.at(static_cast<unsigned char>(bytes->front())) = id;
      vocabulary_.emplace(std::move(*bytes), id);
    }
  }
  // Without these options, tokenizers drops a byte that has no token, and so does merge_bytes.
  if (std::ranges::find(byte_ids_, std::optional<int32_t>{}) != byte_ids_.end()) {
    if (model.flag_or("byte_fallback", false)) model.refuse_unsupported("byte_fallback", way_out);
    if (model.has("unk_token")) model.refuse_unsupported("unk_token", way_out);
  }
  read_merges(model);
}

void BytePairEncoder::read_merges(const JsonFields& model) {
  const Json& ids = model.required("vocab");
  int32_t rank = 0;
  for (const Json& merge : model.array("merges")) {
    const auto parts = merge_parts(merge);
    const auto id_of = [&](const std::string& token) {
      const auto entry = ids.find(token);
      if (entry != ids.end()) return entry->get<int32_t>();
      throw InputError("{}: the merge {} needs {}, which is not in the vocabulary", model.origin(),
                       describe(merge), in_quotes(token));
    };
    if (!parts) throw InputError("{}: the merge {} is not a pair of tokens", model.origin(), describe(merge));
    merges_[pair_key(id_of(parts->first), id_of(parts->second))] = {rank++,
                                                                    id_of(parts->first + parts->second)};
  }
}

const BytePairEncoder::Merge* BytePairEncoder::find_merge(int32_t left, int32_t right) const {
  const auto merge = merges_.find(pair_key(left, right));
  return merge == merges_.end() ? nullptr : &merge->second;
}

// A linked list and a heap of candidates, so that a very long word takes n log n.
std::vector<int32_t> BytePairEncoder::merge_bytes(std::string_view word) const {
  constexpr int32_t absorbed = -1;
  struct Symbol {
    int32_t id;
    int32_t previous;
    int32_t next;
  };
  std::vector<Symbol> symbols;
  for (const char byte : word) {
    const auto index = static_cast<int32_t>(symbols.size());
    if (const auto id = byte_ids_[static_cast<unsigned char>(byte)]) {
      symbols.push_back({*id, index - 1, index + 1});
    }
  }
  const auto count = static_cast<int32_t>(symbols.size());
  const auto merge_at = [&](int32_t left) {
    const bool paired = left >= 0 && symbols[left].id != absorbed && symbols[left].next < count;
    return paired ? find_merge(symbols[left].id, symbols[symbols[left].next].id) : nullptr;
  };

  using Candidate = std::pair<int32_t, int32_t>;  // The lowest rank first, and there the leftmost.
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto offer = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) candidates.emplace(merge->rank, left);
  };
  for (int32_t left = 0; left < count; ++left) offer(left);
  while (!candidates.empty()) {
    const auto [rank, left] = candidates.top();
    candidates.pop();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;  // An earlier merge took one of the two.
    Symbol& right = symbols[symbols[left].next];
    symbols[left].id = merge->result;
    symbols[left].next = right.next;
    right.id = absorbed;
    if (right.next < count) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }

  std::vector<int32_t> ids;
  for (int32_t index = 0; index < count; index = symbols[index].next) ids.push_back(symbols[index].id);
  return ids;
}

void BytePairEncoder::encode(std::string_view word, std::vector<int32_t>& ids) {
  constexpr size_t most_remembered = 100'000;
  constexpr size_t longest_remembered = 64;
  std::string key(word);
  if (const auto known = remembered_.find(key); known != remembered_.end()) {
    ids.insert(ids.end(), known->second.begin(), known->second.end());
    return;
  }
  const auto whole = whole_words_first_ ? vocabulary_.find(key) : vocabulary_.end();
  std::vector<int32_t> merged = whole != vocabulary_.end() ? std::vector{whole->second} : merge_bytes(word);
  ids.insert(ids.end(), merged.begin(), merged.end());
  if (remembered_.size() == most_remembered) remembered_.clear();
  if (word.size() <= longest_remembered) remembered_.emplace(std::move(key), std::move(merged));
}

}  // namespace zrun
