#include "model/initial_weights.h"

namespace zrun {

void draw_initial_weights(Stream& stream, const Parameter& parameter, uint64_t seed, Range elements,
                          const Tensor& out) {
  const Initializer& initial = parameter.traits.initial;
  const uint64_t key = random_key(seed, RandomPurpose::initial_weights, 0, parameter.info.name);
  if (initial.kind == Initializer::Kind::normal) {
    stream.run(op::RandomNormal{out, initial.value, key, elements.begin});
  } else {
    std::vector<float> values(elements.size(), initial.value);
    for (int64_t i = 0; i < elements.size() && initial.kind == Initializer::Kind::uniform; ++i) {
      const uint32_t bits = random_bits(key, static_cast<uint32_t>(elements.begin + i)).first;
      values[i] *= (2 * to_unit_interval(bits)) - 1;
    }
    std::vector<std::byte> bytes(out.bytes());
    encode_floats(out.type, values, bytes);
    stream.upload(bytes, out);
  }
  const int64_t columns = parameter.info.shape.back();
  const Range zeros = Range{0, columns}.shifted(initial.zero_row * columns).overlap(elements);
  if (!zeros.empty()) stream.run(op::Zero{out.slice(zeros.shifted(-elements.begin))});
}

}  // namespace zrun
