#include "model/initial_weights.h"

#include "core/lora_names.h"

namespace zrun {
namespace {

void upload_floats(Stream& stream, const std::vector<float>& values, const Tensor& out) {
  std::vector<std::byte> bytes(out.bytes());
  encode_floats(out.type, values, bytes);
  stream.upload(bytes, out);
}

std::vector<float> draw_adapter(const TensorInfo& tensor, uint64_t key, Range elements) {
  std::vector<float> values(elements.size());
  if (tensor.name.ends_with(lora_b_suffix)) return values;
  const float bound = 1 / std::sqrt(static_cast<float>(tensor.shape[1]));
  for (int64_t i = 0; i < elements.size(); ++i) {
    values[i] =
        bound *
        ((2 * to_unit_interval(random_bits(key, static_cast<uint32_t>(elements.begin + i)).first)) - 1);
  }
  return values;
}

}  // namespace

void draw_initial_weights(Stream& stream, const DecoderSpec& spec, const DecoderParameters& parameters,
                          uint64_t seed, int parameter, Range elements, const Tensor& out) {
  const TensorInfo& tensor = parameters.layout.parameters()[parameter].info;
  const uint64_t key = random_key(seed, RandomPurpose::initial_weights, 0, tensor.name);
  if (spec.lora) return upload_floats(stream, draw_adapter(tensor, key, elements), out);
  if (tensor.shape.size() == 1) {
    return upload_floats(stream, std::vector(elements.size(), tensor.name.ends_with(".bias") ? 0.0F : 1.0F),
                         out);
  }
  stream.run(op::RandomNormal{out, spec.initial_deviation, key, elements.begin});
  const Range padding = Range{0, spec.width}.shifted(spec.padding_token * spec.width).overlap(elements);
  if (parameter == parameters.embedding && !padding.empty()) {
    stream.run(op::Zero{out.slice(padding.shifted(-elements.begin))});
  }
}

}  // namespace zrun
