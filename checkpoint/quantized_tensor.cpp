#include "checkpoint/quantized_tensor.h"

#include <future>
#include <numeric>
#include <vector>

#include "core/parallel.h"
#include "core/quantized_weights.h"

namespace zrun {

QuantizedTensor QuantizedTensor::of(const ReadValues& read_values, int64_t elements, DType type,
                                    DType loaded_type, int threads) {
  // Calls visit(piece, values) on the pieces that overlap the range. They are the same at any number of
  // ranks.
  constexpr int64_t piece_elements = 8 * nested_group_elements;
  const auto for_each_piece = [=](Range range, const auto& visit) {
    const int64_t first = range.begin / piece_elements;
    parallel_for(ceil_div(range.end, piece_elements) - first, threads, [&](size_t index, size_t /*thread*/) {
      const Range piece = Range{0, piece_elements}
                              .shifted((first + static_cast<int64_t>(index)) * piece_elements)
                              .overlap({0, elements});
      std::vector<float> values(piece.size());
      read_values(piece.begin, values);
      if (loaded_type == DType::bf16) {
        for (float& value : values) value = widen(round_to_bf16(value));
      }
      visit(piece, values);
    });
  };

  const std::shared_future<float> mean_scale = std::async(std::launch::deferred, [=] {
    std::vector<double> sums(ceil_div(elements, piece_elements));
    for_each_piece({0, elements}, [&](Range piece, std::span<const float> values) {
      sums[piece.begin / piece_elements] = sum_of_group_scales(values);
    });
    return static_cast<float>(std::accumulate(sums.begin(), sums.end(), 0.0) /
                              static_cast<double>(ceil_div(elements, weight_group_elements)));
  });

  return {type, elements, [=](Range range, std::span<std::byte> blocks) {
            const float offset = type == DType::nf4 ? mean_scale.get() : 0;
            for_each_piece(range, [&](Range piece, std::span<const float> values) {
              std::vector<std::byte> bytes(stored_bytes(type, piece.size()));
              quantize(type, values, offset, bytes);
              const Range wanted = piece.overlap(range);
              std::copy_n(bytes.begin() + stored_bytes(type, wanted.begin - piece.begin),
                          stored_bytes(type, wanted.size()),
                          blocks.begin() + stored_bytes(type, wanted.begin - range.begin));
            });
          }};
}

void QuantizedTensor::read(int64_t first_element, std::span<float> values) const {
  const int64_t size = traits_of(type).block_elements;
  const Range range{first_element / size * size,
                    std::min(round_up(first_element + std::ssize(values), size), elements)};
  std::vector<std::byte> blocks(stored_bytes(type, range.size()));
  std::vector<float> whole(range.size());
  read_blocks(range, blocks);
  dequantize(type, blocks, whole);
  std::copy_n(whole.begin() + (first_element - range.begin), values.size(), values.begin());
}

}  // namespace zrun
