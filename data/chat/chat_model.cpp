#include "data/chat/chat_model.h"

#include <fmt/ranges.h>

namespace zrun {
namespace {

std::vector<int32_t> read_stop_ids(const Path& path) {
  if (!local_files().exists(path)) return {};
  std::vector<int32_t> ids;
  // A number is iterated as a list of itself, and null as an empty one.
  for (const Json& id : read_json_object(path, 16 * mebi).value("eos_token_id", Json())) {
    if (id.is_number_unsigned() && id <= INT32_MAX) ids.push_back(id);
  }
  return ids;
}

}  // namespace

ChatModel ChatModel::read(const Path& model_folder) {
  ChatModel model{TokenizerTemplates::read(model_folder),
                  read_stop_ids(model_folder / "generation_config.json")};
  if (model.stop_ids.empty()) model.stop_ids = read_stop_ids(model_folder / "config.json");
  return model;
}

std::string ChatModel::describe() const { return fmt::format("{} {}", templates.describe(), stop_ids); }

}  // namespace zrun
