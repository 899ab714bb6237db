#include "runtime/session/inputs/tuning.h"

#include "checkpoint/bitsandbytes.h"
#include "checkpoint/model_files.h"
#include "checkpoint/name_pattern.h"

namespace zrun {
namespace {

// One entry of unfrozen_parameters: a pattern, and optionally rows such as [:32000] or [5].
struct UnfrozenEntry {
  explicit UnfrozenEntry(std::string_view text) {
    const size_t bracket = text.rfind('[');
    const std::string_view slice = text.substr(bracket + 1, text.size() - bracket - 2);
    if (bracket != std::string_view::npos && bracket > 0 && text.ends_with(']') &&
        slice.find_first_not_of("0123456789:") == std::string_view::npos &&
        std::ranges::count(slice, ':') <= 1) {
      const size_t colon = slice.find(':');
      const std::string_view first = slice.substr(0, colon);
      if (!first.empty()) rows.begin = parse_number<int64_t>(first).value_or(max_tensor_elements);
      if (colon != std::string_view::npos) {
        rows.end = parse_number<int64_t>(slice.substr(colon + 1)).value_or(rows.end);
      } else if (!slice.empty()) {
        rows.end = std::min(rows.begin, max_tensor_elements) + 1;
      }
      text = text.substr(0, bracket);
    }
    // axolotl takes a dot literally, unless a plus follows it.
    for (size_t i = 0; i < text.size(); ++i) {
      const bool is_escaped = i > 0 && text[i - 1] == '\\';
      if (text[i] == '.' && !is_escaped && !text.substr(i + 1).starts_with('+')) expression += '\\';
      expression += text[i];
    }
  }

  std::string expression;
  Range rows{0, max_tensor_elements};
};

std::vector<Range> rows_outside(std::vector<Range> trained, int64_t rows) {
  std::ranges::sort(trained, {}, &Range::begin);
  trained.push_back({rows, rows});
  std::vector<Range> outside;
  int64_t covered = 0;
  for (const Range part : trained) {
    if (part.begin > covered) outside.push_back({covered, part.begin});
    covered = std::max(covered, part.end);
  }
  return outside;
}

std::optional<StoredQuantization> quantization_in(const Path& folder) {
  const Path path = folder / config_name;
  return stored_quantization({read_json_object(path, max_model_config_bytes), path.string()});
}

}  // namespace

std::vector<std::string> expand_lora_targets(std::span<const std::string> targets,
                                             const DecoderParameters& model) {
  std::vector<std::string> modules{model.embedding.name};
  model.for_each_linear([&](const LinearLayer& linear) { modules.push_back(linear.name); });
  std::vector<std::string> names;
  for (const std::string& target : targets) {
    if (target.find_first_of("\\*+?()[]{}|^$") == std::string::npos) {
      names.push_back(target);
      continue;
    }
    const NamePattern pattern(target, "lora_target_modules", NamePattern::Extent::whole);
    const size_t before = names.size();
    std::ranges::copy_if(modules, std::back_inserter(names),
                         [&](const std::string& name) { return pattern.match(name).has_value(); });
    if (names.size() > before) continue;
    throw InputError(
        "the pattern {} in lora_target_modules matches no module; it must match a whole name, such as {}",
        in_quotes(target), modules.at(1));
  }
  return names;
}

std::map<std::string, std::vector<Range>> find_unfrozen(std::span<const std::string> patterns,
                                                        const BaseModel& model) {
  const std::string embedding = model.spec.embedding_name + ".weight";
  const std::string head = model.spec.head_name + ".weight";
  std::vector<TensorInfo> tensors = model.parameters.model_tensors;
  // The weight files may yet show that the head is not tied.
  if (model.spec.tied_embedding) tensors.push_back({head, {model.spec.vocabulary, model.spec.hidden_size}});
  std::map<std::string, std::vector<Range>> rows;
  for (const std::string& text : patterns) {
    const UnfrozenEntry entry(text);
    const NamePattern pattern(entry.expression, "unfrozen_parameters");
    bool matches = false;
    std::string too_short;
    for (const TensorInfo& tensor : tensors) {
      const Range own = entry.rows.overlap({0, tensor.shape.front()});
      if (!pattern.match(tensor.name)) continue;
      if (own.empty()) {
        too_short = fmt::format("{} has {}", tensor.name, format_count(tensor.shape.front(), "row"));
        continue;
      }
      rows[tensor.name].push_back(own);
      matches = true;
    }
    if (matches) continue;
    if (!too_short.empty()) {
      throw InputError("{} in unfrozen_parameters selects no rows, because {}; correct the slice",
                       in_quotes(text), too_short);
    }
    throw InputError(
        "{} in unfrozen_parameters matches no weights; it must match from the start of a name, such as {}",
        in_quotes(text), embedding);
  }
  if (model.spec.tied_embedding && rows.contains(head) && !rows.contains(embedding)) {
    throw InputError(
        "unfrozen_parameters names {}, which this model ties to its embedding; add {} to train both",
        model.spec.head_name, embedding);
  }
  for (const TensorInfo& tensor : tensors) {
    if (rows.contains(tensor.name)) rows[tensor.name] = rows_outside(rows[tensor.name], tensor.shape.front());
  }
  return rows;
}

std::optional<QuantizationSpec> choose_quantization(const AdapterSection& keys, const BaseModel& model,
                                                    const Notify& notify) {
  const std::optional<StoredQuantization> stored = quantization_in(model.folder);
  const std::optional<DType> wanted = keys.quantized_type();
  if (!stored && !wanted) return std::nullopt;
  if (!keys.enabled) {
    throw InputError(
        "base_model is stored in 4 bits, so its weights cannot be trained; set adapter: qlora, or start from "
        "its unquantized weights");
  }
  const StoredQuantization chosen =
      stored.value_or(StoredQuantization{wanted.value_or(DType::nf4), keys.unquantized_modules});
  if (chosen.type != wanted) {
    notify(note("base_model is stored in {}, and keeps that format", type_name(chosen.type)));
  }
  QuantizationSpec spec{chosen.type};
  for (const LinearLayer& linear : model.parameters.linear_layers) {
    if (skips_quantization(linear.name, chosen.skip_patterns)) spec.skipped.insert(linear.name);
  }
  return spec;
}

void require_stored_quantization(const BaseModel& model, const WeightFiles& weights) {
  const bool is_stored = quantization_in(model.folder).has_value();
  for (const Parameter& parameter : model.parameters.layout.frozen_parameters()) {
    const QuantizedTensor* stored = weights.quantized(parameter.traits.source);
    const std::optional<DType> type = parameter.traits.storage.type;
    if (!type || (stored != nullptr ? stored->type == *type : !is_stored)) continue;
    throw InputError(
        "{} in {} is not stored as the quantization_config in config.json says; download the model again",
        parameter.traits.source, model.folder.string());
  }
}

}  // namespace zrun
