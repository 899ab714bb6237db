#include "cli/merge/rounded_base.h"

#include <fmt/ranges.h>

#include "checkpoint/bitsandbytes.h"
#include "checkpoint/resizing.h"

namespace zrun {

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
