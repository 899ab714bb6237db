#include "cli/merge/trained_base.h"

#include <fmt/ranges.h>

#include "checkpoint/bitsandbytes.h"
#include "runtime/session/inputs/vocabulary.h"

namespace zrun {
namespace {

// Returns 0 unless the config's vocab_size is that of tensors that can be resized.
int64_t resizable_rows(const WeightFiles& model, const JsonFields& config) {
  for (const auto& [name, shape] : model.shapes()) {
    if (has_token_rows(name) && shape.size() == 2 && config.optional("vocab_size") == shape[0]) {
      return shape[0];
    }
  }
  return 0;
}

// Returns 0 if the adapter has no tensor with an entry for each token.
int64_t rows_in_tensors(const AdapterFiles& adapter) {
  for (const auto* whole : {&adapter.copies, &adapter.replacements}) {
    for (const auto& [tensor, name] : *whole) {
      const Shape& shape = adapter.weights.find(name)->shape;
      if (has_token_rows(tensor) && shape.size() == 2) return shape[0];
    }
  }
  for (const auto& [module, lora] : adapter.loras) {
    if (!has_token_rows(module + ".weight")) continue;
    return lora.is_embedding ? adapter.weights.find(lora.a)->shape[1]
                             : adapter.weights.find(lora.b)->shape[0];
  }
  return 0;
}

// Returns 0 if the folder has no tokenizer that zrun can read.
int64_t tokens_in_folder(const Path& folder) {
  std::optional<TokenizerDefinition> tokenizer = readable_tokenizer({folder});
  return tokenizer ? tokenizer->json.end_of_ids() : 0;
}

int64_t infer_rows(const AdapterFiles& adapter, const Path& model_folder, int64_t stored_rows) {
  const int64_t in_tensors = rows_in_tensors(adapter);
  if (in_tensors >= stored_rows) return in_tensors;
  const int64_t own_tokens = tokens_in_folder(adapter.folder);
  if (in_tensors > 0) {
    const int64_t tokens = own_tokens > 0 ? own_tokens : tokens_in_folder(model_folder);
    if (tokens <= in_tensors) return in_tensors;
    throw InputError(
        "the adapter in {} has rows for {}, but the tokenizer has {}; set base_model to the model that it "
        "was trained on",
        adapter.folder.string(), format_count(in_tensors, "token"), format_count(tokens));
  }
  // Some models are published with a token that has no row, which is no sign of resizing.
  if (own_tokens > stored_rows && own_tokens > tokens_in_folder(model_folder)) return own_tokens;
  // Without a tokenizer, rows beyond the stored ones are accepted only as far as the adapter supplies them.
  int64_t rows = stored_rows;
  for (const auto& entry : adapter.token_rows) {
    const std::set<int64_t> trained(entry.second.rows.begin(), entry.second.rows.end());
    while (trained.contains(rows)) ++rows;
  }
  return rows;
}

}  // namespace

MergedVocabulary::MergedVocabulary(FileSystem& files, const WeightFiles& model, const JsonFields& config,
                                   const AdapterFiles& adapter)
    : stored_rows(resizable_rows(model, config)) {
  if (stored_rows == 0) return;
  if (const std::optional<std::string> record = read_base_record(files, adapter.folder)) {
    resizing = parse_resized_base_record(*record);
    is_recorded = resizing || record->starts_with("1 ") || record->starts_with("2 ");
    if (is_recorded) return;
  }
  if (const int64_t rows = infer_rows(adapter, model.folder(), stored_rows); rows != stored_rows) {
    resizing = Resizing{.rows = rows};
  }
}

WeightFiles MergedVocabulary::resized(const WeightFiles& model) const {
  return resizing ? resize_vocabulary(model, stored_rows, *resizing) : model;
}

WeightFiles BaseRounding::apply(const WeightFiles& model, int threads) const {
  constexpr std::string_view suffix = ".weight";
  const auto unrounded = std::make_shared<const WeightFiles>(model);
  WeightFiles rounded = model;
  bool has_layers = false;
  for (const auto& [name, shape] : model.shapes()) {
    const bool is_in_layer = name.starts_with("layers.") || name.find(".layers.") != std::string::npos;
    has_layers |= is_in_layer;
    if (shape.size() != 2 || !is_in_layer || !name.ends_with(suffix) || has_token_rows(name) ||
        skips_quantization(name.substr(0, name.size() - suffix.size()), skip_patterns)) {
      continue;
    }
    const TensorInfo tensor{name, shape};
    model.require(std::array{tensor});
    rounded.present_quantized(name, *model.find(name),
                              QuantizedTensor::of(std::bind_front(&WeightFiles::read, unrounded, name),
                                                  tensor.elements(), type, loaded_type, threads));
  }
  if (has_layers) return rounded;
  throw InputError(
      "zrun cannot tell which weights of this architecture were quantized in training; to merge into the "
      "original weights, pass --load_in_4bit=false");
}

std::string BaseRounding::facts() const {
  return fmt::format(" {} {} {}", type_name(type), type_name(loaded_type), skip_patterns);
}

}  // namespace zrun
