#pragma once

#include <functional>
#include <span>

#include "core/numbers.h"

namespace zrun {

// A tensor in a type of core/quantized_weights.h, which is produced a piece at a time.
struct QuantizedTensor {
  using ReadValues = std::function<void(int64_t first_element, std::span<float> values)>;

  // Quantizes what `read_values` gives, after rounding it to `loaded_type`, as transformers does. Double
  // quantization needs a mean over the whole tensor, so the first read of any part then reads all of it.
  static QuantizedTensor of(const ReadValues& read_values, int64_t elements, DType type, DType loaded_type,
                            int threads);

  // The dequantized values, from any element on.
  void read(int64_t first_element, std::span<float> values) const;

  DType type = DType::nf4;
  int64_t elements = 0;
  // The range must start on a block, and end on one or at the tensor's end.
  std::function<void(Range range, std::span<std::byte> blocks)> read_blocks;
};

}  // namespace zrun
