#include "cli/merge/merged_weights.h"

#include <cmath>

#include "checkpoint/bitsandbytes.h"
#include "checkpoint/model_weights.h"
#include "checkpoint/weight_digest.h"
#include "compute/cpu/cpu_device.h"
#include "core/text.h"
#include "model/hf_config.h"

namespace zrun {
namespace {

constexpr int64_t piece_elements = 4 * mebi;

Tensor as_matrix(std::vector<float>& values, int64_t rows) {
  return Tensor::matrix(values.data(), DType::f32, rows, std::ssize(values) / rows);
}

std::string merged_header(std::span<const NamedTensor> tensors) {
  return make_safetensors_header(tensors, {{"format", "pt"}});
}

// An adapter for the headless model class has shorter names. They must match the stored names unchanged.
bool takes_standard_names(const JsonFields& config, const AdapterFiles& adapter) {
  return is_known_family(config) && std::ranges::any_of(adapter.modules, [](const std::string& module) {
           return module.starts_with("model.") || module == "lm_head";
         });
}

WeightFiles open_model_to_merge(FileSystem& files, const Path& folder, const JsonFields& config,
                                const AdapterFiles& adapter) {
  // PEFT transposes the update of these models' Conv1D layers, even if fan_in_fan_out is false.
  if (const Json& type = config.optional("model_type"); type == "gpt2" || type == "openai-gpt") {
    config.refuse_unsupported("model_type", "its weights are [inputs, outputs], so merge with PEFT");
  }
  refuse_named_weights(config);
  WeightFiles weights = open_stored_weights(files, folder);
  if (takes_standard_names(config, adapter)) {
    standardize_names(weights, config.flag_or("tie_word_embeddings", false));
  }
  return weights;
}

// DoRA keeps each row's direction, and gives it the length that the adapter has learned.
void set_row_norms(std::span<const float> norms, std::span<float> values) {
  const size_t columns = values.size() / norms.size();
  for (size_t index = 0; index < norms.size(); ++index) {
    const std::span<float> row = values.subspan(index * columns, columns);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const float factor = norms[index] / static_cast<float>(std::sqrt(squares));
    for (float& value : row) value *= factor;
  }
}

}  // namespace

MergedWeights::MergedWeights(FileSystem& files, const Path& model_folder, const AdapterFiles& adapter,
                             const std::optional<BaseRounding>& rounding, int threads)
    : adapter_(adapter),
      config_origin_((model_folder / config_name).string()),
      config_(read_json_object(config_origin_, max_model_config_bytes)),
      is_stored_quantized_(stored_quantization({config_, config_origin_}).has_value()),
      rounding_(is_stored_quantized_ ? std::nullopt : rounding),
      stored_(open_model_to_merge(files, model_folder, {config_, config_origin_}, adapter)),
      vocabulary_(files, stored_, {config_, config_origin_}, adapter),
      model_(vocabulary_.resized(rounding_ ? rounding_->apply(stored_, threads) : stored_)),
      plan_(model_, {config_, config_origin_}, adapter),
      device_(make_cpu_device(threads)),
      stream_(device_->make_stream(StreamRole::compute)) {
  lay_out_files();
}

// Each weight file of the model becomes one file of the result. Safetensors files keep their names.
void MergedWeights::lay_out_files() {
  std::map<std::string, std::vector<NamedTensor>> by_source;
  for (const auto& [name, recipe] : plan_.tensors) {
    const std::string& stored = model_.find(name) != nullptr ? name : recipe.source;
    by_source[model_.file_of(stored)].emplace_back(name, *model_.find(recipe.source));
  }
  const bool keeps_names = std::ranges::all_of(model_.file_names(), is_safetensors);
  for (auto& [source, tensors] : by_source) {
    // With the widest elements first, every tensor is aligned. Ties keep their stored order.
    std::ranges::stable_sort(tensors, {}, [](const NamedTensor& tensor) {
      const auto& [type_name, type, shape, bytes] = tensor.second;
      return std::pair(-bytes.size() / std::max<int64_t>(TensorInfo{.shape = shape}.elements(), 1),
                       bytes.begin);
    });
    const std::string name = keeps_names             ? source
                             : by_source.size() == 1 ? std::string(single_weights_name)
                                                     : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                                   file_sizes_.size() + 1, by_source.size());
    int64_t& size = file_sizes_[name] = std::ssize(merged_header(tensors));
    for (const NamedTensor& tensor : tensors) size += tensor.second.bytes.size();
    tensors_by_file_[name] = std::move(tensors);
  }
}

std::optional<std::string> MergedWeights::index_json() const {
  if (file_sizes_.contains(std::string(single_weights_name))) return std::nullopt;
  Json weight_map;
  int64_t bytes = 0;
  for (const auto& [file_name, tensors] : tensors_by_file_) {
    for (const auto& [name, stored] : tensors) {
      weight_map[name] = file_name;
      bytes += stored.bytes.size();
    }
  }
  return Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", weight_map}}.dump(2) + "\n";
}

void MergedWeights::report_base(const Notify& notify) const {
  if (is_stored_quantized_) {
    notify(note("base_model is stored in NF4, so the adapter is added to its dequantized weights"));
  } else if (rounding_) {
    const bool is_int8 = rounding_->type == DType::int8_weights;
    notify(
        note("the adapter is added to base_model's weights rounded to {}, as they were in training; to add "
             "it to the original weights, pass --load_in_{}bit=false",
             is_int8 ? "int8" : "NF4", is_int8 ? 8 : 4));
  }
}

void MergedWeights::report_resizing(const Notify& notify) const {
  if (!vocabulary_.resizing) return;
  const int64_t rows = vocabulary_.resizing->rows;
  notify(note("the merged model has the adapter's vocabulary of {} rows, where base_model has {}",
              format_count(rows), format_count(vocabulary_.stored_rows)));
  if (vocabulary_.is_recorded) return;
  for (const auto& [name, recipe] : plan_.tensors) {
    if (!has_token_rows(name) || !recipe.replacement.empty()) continue;
    int64_t missing = rows - vocabulary_.stored_rows;
    if (recipe.tokens != nullptr) {
      missing -= std::ranges::count_if(recipe.tokens->rows,
                                       [&](int64_t row) { return row >= vocabulary_.stored_rows; });
    }
    if (missing <= 0) continue;
    notify(
        note("the adapter lacks {} of {}; the mean of base_model's rows stands in, as in "
             "resize_token_embeddings",
             format_count(missing, "new row"), in_quotes(name)));
  }
}

void MergedWeights::finish_config(std::string& text, int64_t sequence_len, const Notify& notify) const {
  report_base(notify);
  report_resizing(notify);
  const JsonFields fields(config_, config_origin_);
  Json changes = Json::object();
  if (needs_more_positions(fields, sequence_len, notify)) changes["max_position_embeddings"] = sequence_len;
  if (plan_.unties_head) {
    changes["tie_word_embeddings"] = false;
    notify(note("the merged model has a separate head, so its config.json gets tie_word_embeddings: false"));
  }
  if (const std::optional<Json> names = architectures_with_head(fields);
      names && takes_standard_names(fields, adapter_)) {
    changes["architectures"] = *names;
  }
  if (changes.empty() && !is_stored_quantized_) return;
  Json config = parse_json(text, config_origin_);
  config.erase("quantization_config");
  config.update(changes);
  text = config.dump(2) + "\n";
}

std::vector<float> MergedWeights::read_adapter(const std::string& name, Range elements) const {
  std::vector<float> values(elements.size());
  adapter_.weights.read(name, elements.begin, values);
  if (all_finite(values)) return values;
  throw InputError("{} in {} holds values that are not finite; merge an earlier checkpoint", in_quotes(name),
                   adapter_.folder.string());
}

std::vector<float> MergedWeights::read_transposed(const std::string& name, Range columns) const {
  const Shape& shape = adapter_.weights.find(name)->shape;
  std::vector<float> values(columns.size() * shape[0]);
  for (int64_t row = 0; row < shape[0]; ++row) {
    const std::vector<float> part = read_adapter(name, columns.shifted(row * shape[1]));
    for (int64_t column = 0; column < columns.size(); ++column) {
      values[(column * shape[0]) + row] = part[column];
    }
  }
  return values;
}

void MergedWeights::replace_token_rows(const TokenRows& tokens, Range rows, std::span<float> values) const {
  const int64_t columns = std::ssize(values) / rows.size();
  for (int64_t index = 0; index < std::ssize(tokens.rows); ++index) {
    const int64_t row = tokens.rows[index];
    if (row < rows.begin || row >= rows.end) continue;
    std::ranges::copy(read_adapter(tokens.name, {index * columns, (index + 1) * columns}),
                      values.begin() + ((row - rows.begin) * columns));
  }
}

// The update is scale * B * A, transposed for an embedding. For a bias it is scale times B's bias.
void MergedWeights::add_lora(const LoraModule& lora, std::vector<float>& right_factor, Range rows,
                             std::vector<float>& values) const {
  const bool is_bias = right_factor.empty();
  std::vector<float> change = is_bias ? read_adapter(lora.bias, rows) : std::vector<float>(values.size());
  std::vector<float> left_factor;
  if (!is_bias) {
    left_factor = lora.is_embedding ? read_transposed(lora.a, rows)
                                    : read_adapter(lora.b, {rows.begin * lora.rank, rows.end * lora.rank});
    stream_->run(op::Matmul{as_matrix(left_factor, rows.size()), as_matrix(right_factor, lora.rank),
                            as_matrix(change, rows.size())});
  }
  const Tensor sum = as_matrix(values, rows.size());
  stream_->run(op::Scale{as_matrix(change, rows.size()), sum, static_cast<float>(lora.scale), sum});
  stream_->synchronize();
  if (!lora.magnitude.empty()) set_row_norms(read_adapter(lora.magnitude, rows), values);
}

// Computes in fp32, and rounds once at the end.
void MergedWeights::merge_tensor(const std::string& name, const TensorRecipe& recipe,
                                 const Sink& sink) const {
  const StoredTensor& stored = *model_.find(recipe.source);
  const DType type = stored.type.value_or(DType::f32);
  const LoraModule* lora = recipe.lora;
  const bool is_matrix = stored.shape.size() == 2;
  const int64_t columns = is_matrix ? std::max<int64_t>(stored.shape[1], 1) : 1;
  std::vector<float> right_factor;
  if (lora != nullptr && is_matrix) {
    right_factor = lora->is_embedding ? read_transposed(lora->b, {0, lora->rank})
                                      : read_adapter(lora->a, {0, lora->rank * stored.shape[1]});
  }
  std::vector<float> values;
  std::vector<std::byte> bytes;
  const int64_t piece_rows =
      std::max<int64_t>(piece_elements / std::max(columns, lora != nullptr ? lora->rank : 1), 1);
  for_each_chunk({0, stored.bytes.size() / element_bytes(type) / columns}, piece_rows, [&](Range rows) {
    const Range elements{rows.begin * columns, rows.end * columns};
    values.resize(elements.size());
    if (recipe.replacement.empty()) {
      model_.read(recipe.source, elements.begin, values);
    } else {
      values = read_adapter(recipe.replacement, elements);
    }
    if (recipe.tokens != nullptr) replace_token_rows(*recipe.tokens, rows, values);
    if (lora != nullptr) add_lora(*lora, right_factor, rows, values);
    bytes.resize(stored_bytes(type, elements.size()));
    encode_floats(type, values, bytes);
    if (type == DType::f16) decode_floats(type, bytes, values);
    if (!all_finite(values)) {
      throw InputError("{} is not finite in {} once it is merged; check the adapter and base_model",
                       in_quotes(name), type_name(type));
    }
    sink(bytes);
  });
}

void MergedWeights::copy_tensor(const std::string& name, const Sink& sink) const {
  std::vector<std::byte> bytes;
  for_each_chunk({0, model_.find(name)->bytes.size()}, 4 * mebi, [&](Range piece) {
    bytes.resize(piece.size());
    model_.read_bytes(name, piece.begin, bytes);
    sink(bytes);
  });
}

void MergedWeights::write(const std::string& file_name, File& out,
                          const std::function<void(int64_t)>& advance) const {
  int64_t written = 0;
  const Sink append = [&](std::span<const std::byte> bytes) {
    out.write_at(written, bytes);
    out.begin_sync({written, written + std::ssize(bytes)});
    written += std::ssize(bytes);
    advance(std::ssize(bytes));
  };
  const std::vector<NamedTensor>& tensors = tensors_by_file_.at(file_name);
  append(bytes_of(merged_header(tensors)));
  for (const NamedTensor& tensor : tensors) {
    const TensorRecipe& recipe = plan_.tensors.at(tensor.first);
    model_.check_crc(recipe.source);
    // The checksum of a tied matrix may be recorded under the head, even though the head is left out.
    if (recipe.source == embedding_weight && model_.find(head_weight) != nullptr &&
        !plan_.tensors.contains(head_weight)) {
      model_.check_crc(head_weight);
    }
    if (recipe.changes_source()) {
      merge_tensor(tensor.first, recipe, append);
    } else {
      copy_tensor(recipe.source, append);
    }
  }
}

}  // namespace zrun
