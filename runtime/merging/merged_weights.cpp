#include "runtime/merging/merged_weights.h"

#include <fmt/ranges.h>

#include "checkpoint/model_files.h"
#include "compute/cpu/cpu_device.h"
#include "core/lora_names.h"
#include "core/text.h"
#include "model/parameters.h"

namespace zrun {
namespace {

constexpr int64_t piece_elements = 4 * mebi;
// A is held whole. With its bytes as they are read, this bounds a merge's memory.
constexpr int64_t most_adapter_elements = 64 * mebi;

bool are_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

Tensor as_matrix(std::vector<float>& values, int64_t rows) {
  return Tensor::matrix(values.data(), DType::f32, rows, std::ssize(values) / rows);
}

}  // namespace

MergedWeights::MergedWeights(FileSystem& files, Path model_folder, const AdapterFiles& adapter, int threads)
    : files_(files),
      folder_(std::move(model_folder)),
      adapter_(adapter),
      model_(files, folder_),
      device_(make_cpu_device(threads)),
      stream_(device_->make_stream(StreamRole::compute)) {
  for (const std::string& name : list_weight_files(files, folder_)) {
    file_sizes_[name] = files.open(folder_ / name, OpenMode::read)->size();
  }
  const Json config = read_json_object(folder_ / config_name, max_model_config_bytes);
  const JsonFields fields(config, (folder_ / config_name).string());
  if (fields.has("quantization_config")) {
    fields.refuse_unsupported("quantization_config", "merge into the model's unquantized weights");
  }
  const bool is_tied =
      fields.flag_or("tie_word_embeddings", model_.find(std::string(head_tensor_name)) == nullptr);

  for (const std::string& module : adapter.modules) {
    const Shape& a = adapter.weights.find(lora_a_name(module))->shape;
    require_place(module + ".weight", {adapter.weights.find(lora_b_name(module))->shape[0], a[1]}, is_tied);
    if (a[0] * a[1] > most_adapter_elements) {
      throw InputError("{} has over {} elements, the limit for a merge; use PEFT for this adapter",
                       in_quotes(lora_a_name(module)), format_count(most_adapter_elements));
    }
    modules_by_weight_[module + ".weight"] = module;
  }
  for (const auto& [tensor, name] : adapter.replacements) {
    require_place(tensor, adapter.weights.find(name)->shape, is_tied);
  }
}

void MergedWeights::require_place(const std::string& tensor, const Shape& shape, bool head_is_tied) const {
  if (head_is_tied && (tensor == head_tensor_name || tensor.ends_with("embed_tokens.weight"))) {
    throw InputError(
        "the adapter in {} changes {}, but the model ties its head to its embedding, so a merge would change "
        "both; load the adapter with PEFT instead",
        adapter_.folder.string(), in_quotes(tensor));
  }
  const StoredTensor* stored = model_.find(tensor);
  if (stored == nullptr || stored->shape != shape) {
    throw InputError(
        "the adapter in {} is for a {} of the shape {}, and {} has {}; set base_model to the model that it "
        "was trained on",
        adapter_.folder.string(), in_quotes(tensor), shape, folder_.string(),
        stored == nullptr ? "none" : fmt::format("one of {}", stored->shape));
  }
  model_.require(std::array{TensorInfo{tensor, shape}});
}

std::optional<std::string> MergedWeights::index_json() const {
  if (file_sizes_.contains(std::string(single_weights_name))) return std::nullopt;
  Json index = read_json_object(folder_ / weights_index_name, 64 * mebi);
  int64_t bytes = 0;
  for (const std::string& name : model_.names()) bytes += model_.find(name)->bytes.size();
  if (!index["metadata"].is_object()) index["metadata"] = Json::object();
  index["metadata"]["total_size"] = bytes;
  return index.dump(2) + "\n";
}

std::vector<float> MergedWeights::read_adapter(const std::string& name, Range elements) const {
  std::vector<float> values(elements.size());
  adapter_.weights.read(name, elements.begin, values);
  if (are_finite(values)) return values;
  throw InputError("{} in {} holds values that are not finite; merge an earlier checkpoint", in_quotes(name),
                   adapter_.folder.string());
}

// W + scale B A in fp32, rounded once.
void MergedWeights::write_tensor(const std::string& name, const StoredTensor& stored, File& out,
                                 const std::function<void(int64_t)>& advance) const {
  const auto module = modules_by_weight_.find(name);
  const auto replacement = adapter_.replacements.find(name);
  const bool is_adapted = module != modules_by_weight_.end();
  const DType type = stored.type.value_or(DType::f32);
  const int64_t rank = adapter_.config.rank;
  const int64_t columns = is_adapted ? std::max<int64_t>(stored.shape[1], 1) : 1;
  std::vector<float> a = is_adapted ? read_adapter(lora_a_name(module->second), {0, rank * stored.shape[1]})
                                    : std::vector<float>();
  std::vector<float> values;
  std::vector<float> change;
  std::vector<std::byte> bytes;
  const int64_t piece_rows = std::max<int64_t>(piece_elements / std::max(columns, rank), 1);
  for_each_chunk({0, stored.bytes.size() / element_bytes(type) / columns}, piece_rows, [&](Range rows) {
    const Range elements{rows.begin * columns, rows.end * columns};
    values.resize(elements.size());
    if (replacement == adapter_.replacements.end()) {
      model_.read(name, elements.begin, values);
    } else {
      values = read_adapter(replacement->second, elements);
    }
    if (is_adapted) {
      std::vector<float> b = read_adapter(lora_b_name(module->second), {rows.begin * rank, rows.end * rank});
      change.resize(values.size());
      const Tensor sum = as_matrix(values, rows.size());
      stream_->run(op::Matmul{as_matrix(b, rows.size()), as_matrix(a, rank), as_matrix(change, rows.size())});
      stream_->run(
          op::Scale{as_matrix(change, rows.size()), sum, static_cast<float>(adapter_.config.scale()), sum});
      stream_->synchronize();
    }
    bytes.resize(stored_bytes(type, elements.size()));
    encode_floats(type, values, bytes);
    if (type == DType::f16) decode_floats(type, bytes, values);
    if (!are_finite(values)) {
      throw InputError("{} is not finite in {} once it is merged; check the adapter and base_model",
                       in_quotes(name), type_name(type));
    }
    out.write_at(stored.bytes.begin + stored_bytes(type, elements.begin), bytes);
    advance(std::ssize(bytes));
  });
}

void MergedWeights::write(const std::string& file_name, File& out,
                          const std::function<void(int64_t)>& advance) const {
  const std::unique_ptr<File> in = files_.open(folder_ / file_name, OpenMode::read);
  int64_t written = 0;
  const auto wrote = [&](int64_t count) {
    out.begin_sync({written, written + count});
    written += count;
    advance(count);
  };
  std::vector<std::byte> bytes;
  const auto copy_until = [&](int64_t end) {
    for_each_chunk({written, end}, piece_elements, [&](Range piece) {
      bytes.resize(piece.size());
      in->read_at(piece.begin, bytes);
      out.write_at(piece.begin, bytes);
      wrote(piece.size());
    });
  };
  const std::map<std::string, StoredTensor> tensors = read_safetensors_header(*in, folder_ / file_name);
  std::multimap<int64_t, std::string> changed;
  for (const auto& [name, stored] : tensors) {
    if (modules_by_weight_.contains(name) || adapter_.replacements.contains(name)) {
      changed.emplace(stored.bytes.begin, name);
    }
  }
  for (const auto& [offset, name] : changed) {
    if (offset < written) {
      throw InputError("{} has tensors that overlap; download it again", (folder_ / file_name).string());
    }
    copy_until(offset);
    write_tensor(name, tensors.at(name), out, wrote);
  }
  copy_until(in->size());
}

}  // namespace zrun
