#include "runtime/train/publishing/published_files.h"

#include "checkpoint/manifest.h"
#include "checkpoint/model_files.h"
#include "checkpoint/output_folder.h"
#include "core/hash.h"
#include "hub_upload/known_digests.h"

namespace zrun {
namespace {

bool is_shard(std::string_view name) { return name.ends_with("_optim_states.safetensors"); }

bool is_local_path(const std::string& text) {
  std::error_code unreadable;
  return std::filesystem::exists(text, unreadable) ||
         (text.find_first_of("/\\") != std::string::npos && !hub::is_repo_name(text));
}

// transformers and PEFT leave these keys in the configs that they save, and in the configs within those.
bool erase_local_paths(OrderedJson& fields, int depth) {
  if (!fields.is_object() || depth > max_json_depth) return false;
  bool has_changed = false;
  for (auto field = fields.begin(); field != fields.end();) {
    const bool names_place = field.key().ends_with("name_or_path") || field.key().ends_with("_file");
    const bool is_local = names_place && field->is_string() && is_local_path(*field);
    has_changed |= is_local || erase_local_paths(*field, depth + 1);
    field = is_local ? fields.erase(field) : std::next(field);
  }
  return has_changed;
}

// Returns nullopt if the JSON holds no local path.
std::optional<std::string> without_local_paths(const std::string& text) {
  OrderedJson fields = OrderedJson::parse(text, nullptr, false);
  if (!erase_local_paths(fields, 0)) return std::nullopt;
  return fields.dump(2) + "\n";
}

void remove_local_paths(PublishedFiles& files) {
  for (const std::string& name : files.names) {
    const Path path = files.folder / name;
    if (!name.ends_with("config.json") || !local_files().exists(path)) continue;
    const std::string text = read_file(local_files(), path, gibi);
    const auto known = files.digests.find(name);
    // Leave a damaged file as it is, because editing it would hide the damage from the upload's check.
    if (known != files.digests.end() && known->second.sha256 != sha256(text)) continue;
    if (std::optional<std::string> edited = without_local_paths(text)) {
      files.edited[name] = std::move(*edited);
      files.digests.erase(name);
    }
  }
}

PublishedFiles listed_in_manifest(const Path& checkpoint) {
  PublishedFiles files{.folder = checkpoint, .digests = hub::read_checkpoint_digests(checkpoint)};
  for (const auto& [name, digests] : files.digests) files.names.insert(name);
  remove_local_paths(files);
  return files;
}

// Records the edited files in the manifest, so that the copy on the Hub passes verification.
void update_manifest(PublishedFiles& files) {
  proto::Manifest manifest = read_manifest(local_files(), files.folder);
  for (proto::FileRecord& file : *manifest.mutable_files()) {
    const auto edited = files.edited.find(file.name());
    if (edited == files.edited.end()) continue;
    file.set_size(std::ssize(edited->second));
    file.clear_sha256();
    file.clear_extents();
    proto::Extent& whole = *file.add_extents();
    whole.set_size(file.size());
    whole.set_sha256(sha256(edited->second));
  }
  files.edited[std::string(manifest_name)] = encode_manifest(manifest);
  files.digests.erase(std::string(manifest_name));
}

}  // namespace

PublishedFiles PublishedFiles::of_checkpoint(const Path& checkpoint) {
  PublishedFiles files = listed_in_manifest(checkpoint);
  if (!files.edited.empty()) update_manifest(files);
  return files;
}

PublishedFiles PublishedFiles::of_model_in_checkpoint(const Path& checkpoint) {
  PublishedFiles files = listed_in_manifest(checkpoint);
  std::erase_if(files.names, [](const std::string& name) { return is_shard(name) || name == manifest_name; });
  std::erase_if(files.digests, [&](const auto& file) { return !files.names.contains(file.first); });
  return files;
}

PublishedFiles PublishedFiles::of_model(const Path& output_dir) {
  const std::optional<ModelRecord> record = OutputFolder(local_files(), output_dir).model_record();
  if (!record) throw SystemError("{} holds no model to upload", output_dir.string());
  PublishedFiles files{.folder = output_dir};
  for (const auto& [name, stamp] : record->stamps) {
    if (!local_files().exists(output_dir / name)) throw hub::DamagedFile(output_dir / name, "is missing");
    files.names.insert(name);
  }
  remove_local_paths(files);
  return files;
}

void PublishedFiles::add_to(hub::UploadRequest& request, const std::string& folder_in_repo) const {
  request.source = folder;
  request.path_in_repo = folder_in_repo;
  request.digests = digests;
  request.exclude = {"*/"};
  for (const std::string& name : names) {
    if (!edited.contains(name)) request.include.push_back(hub::literal_pattern(name));
  }
  for (const auto& [name, text] : edited) request.texts[Path(folder_in_repo) / name] = text;
}

bool is_result_file(std::string_view name) {
  static const hub::Patterns foreign({"pytorch_model*.bin", "pytorch_model.bin.index.json",
                                      "adapter_model.bin", "consolidated*.safetensors", "tf_model*.h5",
                                      "flax_model*.msgpack", "training_args.bin", "modeling_*.py",
                                      "configuration_*.py", "tokenization_*.py"});
  // transformers would prefer these to the tokenizer and the template that the run trained with.
  if (name == processor_template_name || name == tekken_name) return true;
  if (name.starts_with(fmt::format("{}/", named_templates_folder_name)) && name.ends_with(".jinja")) {
    return true;
  }
  return name.find('/') == std::string_view::npos &&
         (is_model_file(name) || is_shard(name) || name == manifest_name || foreign.match(std::string(name)));
}

std::vector<std::string> weight_file_patterns() {
  return {std::string(single_weights_name), std::string(weights_index_name),
          R"(model-?????-of-?????.safetensors)", std::string(adapter_weights_name),
          std::string(adapter_config_name)};
}

}  // namespace zrun
