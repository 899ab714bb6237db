#include "checkpoint/model_files.h"

#include "core/lora_names.h"
#include "core/text_file.h"

namespace zrun {
namespace {

constexpr int64_t max_companion_bytes = 256 * mebi;

// Adds a Python module and, recursively, its relative imports. Other scripts in the folder are not copied.
void add_remote_code(const Path& folder, const std::string& module, SmallFiles& files) {
  constexpr std::string_view relative_import = "from .";
  const std::string name = module + ".py";
  if (!is_remote_code(name) || files.contains(name) || !local_files().exists(folder / name)) return;
  const std::string& code = files[name] = read_file(local_files(), folder / name, max_companion_bytes);
  for (size_t at = code.find(relative_import); at != std::string::npos; at = code.find(relative_import, at)) {
    at += relative_import.size();
    add_remote_code(folder, code.substr(at, std::min<size_t>(code.find(' ', at) - at, 200)), files);
  }
}

}  // namespace

std::string config_with_type(Json config, std::string_view origin, DType type) {
  require_json_object(config, origin);
  const std::string_view name = type == DType::bf16 ? "bfloat16" : "float32";
  if (config.contains("torch_dtype")) config["torch_dtype"] = name;
  if (config.contains("dtype") || !config.contains("torch_dtype")) config["dtype"] = name;
  return config.dump(2) + "\n";
}

SmallFiles read_companions(const Path& folder, DType type) {
  const Path config = folder / config_name;
  const Json fields = read_json_object(config, max_model_config_bytes);
  SmallFiles files{{std::string(config_name), config_with_type(fields, config.string(), type)}};
  for (const Json& entry : fields.value("auto_map", Json())) {
    if (!entry.is_string()) continue;
    const auto& class_name = entry.get_ref<const std::string&>();
    add_remote_code(folder, class_name.substr(0, class_name.find('.')), files);
  }
  for (const std::string_view name : companion_names) {
    if (!local_files().exists(folder / name)) continue;
    // read_text_file drops a byte order mark, which transformers cannot parse.
    files[std::string(name)] = name.ends_with(".json")
                                   ? read_text_file(folder / name, max_companion_bytes)
                                   : read_file(local_files(), folder / name, max_companion_bytes);
  }
  return files;
}

bool is_adapter(std::span<const TensorInfo> tensors) {
  return !tensors.empty() && tensors.front().name.starts_with(adapter_tensor_prefix) &&
         std::ranges::any_of(tensors, is_lora_a, &TensorInfo::name);
}

bool is_model_file(std::string_view name) {
  return is_config_file(name) || name == adapter_weights_name || name == base_fingerprint_name ||
         name == trainer_state_name || std::ranges::count(companion_names, name) > 0 ||
         name == single_weights_name || name == weights_index_name ||
         (name.starts_with("model-") && name.find("-of-") != std::string_view::npos &&
          name.ends_with(".safetensors"));
}

ModelFiles::ModelFiles(std::vector<TensorInfo> model_tensors, DType weight_type, int64_t max_file_bytes)
    : tensors(std::move(model_tensors)), type(weight_type) {
  std::vector<std::vector<TensorInfo>> groups;
  int64_t group_bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t bytes = tensor.elements() * element_bytes(type);
    if (groups.empty() || (group_bytes + bytes > max_file_bytes && !is_adapter(tensors))) {
      groups.emplace_back();
      group_bytes = 0;
    }
    groups.back().push_back(tensor);
    group_bytes += bytes;
  }
  for (size_t file = 0; file < groups.size(); ++file) {
    files.push_back({groups.size() == 1
                         ? std::string(single_weights_name)
                         : fmt::format("model-{:05}-of-{:05}.safetensors", file + 1, groups.size()),
                     lay_out_safetensors(groups[file], type, {{"format", "pt"}})});
    for (const int64_t offset : files.back().layout.offsets) places.push_back({file, offset});
  }
  if (is_adapter(tensors)) files.front().name = adapter_weights_name;
}

std::optional<std::string> ModelFiles::index_json() const {
  if (files.size() == 1) return std::nullopt;
  Json weight_map;
  int64_t elements = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    weight_map[tensors[i].name] = files[places[i].file].name;
    elements += tensors[i].elements();
  }
  const Json index = {
      {"metadata", {{"total_parameters", elements}, {"total_size", elements * element_bytes(type)}}},
      {"weight_map", weight_map}};
  return index.dump(2) + "\n";
}

}  // namespace zrun
