#include "model/initial_weights.h"

namespace zrun {

void draw_initial_weights(Stream& stream, const DecoderSpec& spec, const DecoderParameters& parameters,
                          uint64_t seed, int parameter, Range elements, const Tensor& out) {
  const TensorInfo& tensor = parameters.layout.parameters()[parameter].info;
  if (tensor.shape.size() == 1) {
    std::vector<std::byte> bytes(out.bytes());
    encode_floats(out.type, std::vector(elements.size(), tensor.name.ends_with(".bias") ? 0.0F : 1.0F),
                  bytes);
    stream.upload(bytes, out);
    return;
  }
  stream.run(op::RandomNormal{.out = out,
                              .deviation = spec.initial_deviation,
                              .random_key = random_key(seed, RandomPurpose::initial_weights, 0, tensor.name),
                              .first_element = elements.begin});
  const Range padding = Range{0, spec.width}.shifted(spec.padding_token * spec.width).overlap(elements);
  if (parameter == parameters.embedding && !padding.empty()) {
    stream.run(op::Zero{out.slice(padding.shifted(-elements.begin))});
  }
}

}  // namespace zrun
