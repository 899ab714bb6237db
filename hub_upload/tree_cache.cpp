#include "hub_upload/tree_cache.h"

#include "hub_upload/api/replies.h"

namespace zrun::hub {
namespace {

constexpr int64_t tree_format_version = 1;
constexpr int64_t largest_tree_bytes = 256 * mebi;

}  // namespace

std::optional<std::set<std::string>> paths_in_cached_tree(const Path& file) {
  Json tree;
  try {
    tree = read_json_object(file, largest_tree_bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
  const Json& files = member(tree, "files");
  if (member(tree, "format_version") != tree_format_version || !files.is_object()) return std::nullopt;
  std::set<std::string> paths;
  for (const auto& entry : files.items()) paths.insert(entry.key());
  return paths;
}

std::string cached_tree_text(const Listing& listing) {
  Json files = Json::object();
  for (const auto& [path, file] : listing) {
    Json& entry = files[path] = {{"size", file.size}, {"blob_id", file.blob_id}};
    if (!file.sha256.empty()) entry.update({{"lfs_sha256", file.sha256}, {"lfs_size", file.size}});
  }
  return Json{{"format_version", tree_format_version}, {"files", files}}.dump();
}

}  // namespace zrun::hub
