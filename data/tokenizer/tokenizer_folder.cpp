#include "data/tokenizer/tokenizer_folder.h"

#include "core/text_file.h"

namespace zrun {
namespace {

constexpr int64_t max_tokenizer_file_bytes = 256 * mebi;

}  // namespace

std::optional<std::string> TokenizerFolder::text(std::string_view name) const {
  if (texts != nullptr) {
    const auto found = texts->find(std::string(name));
    return found == texts->end() ? std::nullopt : std::optional(found->second);
  }
  if (!local_files().exists(path / name)) return std::nullopt;
  return read_text_file(path / name, max_tokenizer_file_bytes);
}

Json TokenizerFolder::object(std::string_view name) const {
  Json value = parse_json(text(name).value_or("{}"), origin(name));
  require_json_object(value, origin(name));
  return value;
}

int64_t vocabulary_of(const Json& config) {
  const Json size = config.value("vocab_size", Json());
  return size.is_number_integer() ? size.get<int64_t>() : std::numeric_limits<int32_t>::max();
}

std::vector<int32_t> stop_token_ids(const TokenizerFolder& texts) {
  const int64_t vocabulary = vocabulary_of(texts.object("config.json"));
  std::vector<int32_t> ids;
  for (const std::string_view name : {"generation_config.json", "config.json"}) {
    const Json config = texts.object(name);
    const JsonFields fields(config, texts.origin(name));
    // A lone number iterates as itself, and null as nothing.
    for (const Json& id : fields.optional("eos_token_id")) {
      if (!id.is_number_integer()) fields.reject("eos_token_id", "a token id, or a list of them");
      if (id >= 0 && id < vocabulary) ids.push_back(id.get<int32_t>());
    }
    if (!ids.empty()) break;
  }
  return ids;
}

}  // namespace zrun
