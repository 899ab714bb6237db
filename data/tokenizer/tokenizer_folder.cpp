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
  if (!value.is_object()) {
    throw InputError("{}: expected a JSON object, not {}", origin(name), describe(value));
  }
  return value;
}

}  // namespace zrun
