#include <cmath>
#include <random>

#include "checkpoint/quantized_tensor.h"
#include "compute/operations.h"
#include "core/quantized_weights.h"
#include "test/support/checks.h"

namespace zrun::test {
namespace {

QuantizedTensor quantized_from(const std::vector<float>& values, DType type, int threads) {
  const auto read = [&values](int64_t first, std::span<float> out) {
    std::copy_n(values.begin() + first, out.size(), out.begin());
  };
  return QuantizedTensor::of(read, std::ssize(values), type, DType::f32, threads);
}

TEST_CASE("any shard of a quantized tensor has the whole tensor's blocks", "[quantization]") {
  const DType type = GENERATE(DType::nf4, DType::nf4_f32_scales, DType::int8_weights);
  const int64_t count = GENERATE(1, 63, 4097, 16'384, 300'001);
  CAPTURE(type_name(type), count);
  std::mt19937 generator(count);
  std::normal_distribution<float> normal(0, 0.02F);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(generator); });

  const QuantizedTensor whole = quantized_from(values, type, 1);
  std::vector<std::byte> want(stored_bytes(type, count));
  whole.read_blocks({0, count}, want);
  std::vector<std::byte> got(want.size());
  for_each_chunk({0, count}, 20 * kibi, [&](Range shard) {
    quantized_from(values, type, 3)
        .read_blocks(
            shard, std::span(got).subspan(stored_bytes(type, shard.begin), stored_bytes(type, shard.size())));
  });
  CHECK(got == want);

  const int64_t first = count / 3;
  std::vector<float> rounded(count - first);
  whole.read(first, rounded);
  float worst = 0;
  for (int64_t i = first; i < count; ++i) worst = std::max(worst, std::abs(rounded[i - first] - values[i]));
  // Half the widest gap between levels, times a scale of at most five deviations.
  CHECK(worst < 0.1F * (type == DType::int8_weights ? 0.004F : 0.16F));
}

TEST_CASE("quantizing keeps zeros, and does not hide a value that is not finite", "[quantization]") {
  const DType type = GENERATE(DType::nf4, DType::nf4_f32_scales, DType::int8_weights);
  std::vector<float> values(600);
  std::vector<float> rounded(values.size(), 1);
  quantized_from(values, type, 1).read(0, rounded);
  CHECK(rounded == values);
  values[300] = GENERATE(INFINITY, NAN);
  quantized_from(values, type, 1).read(0, rounded);
  CHECK_FALSE(std::isfinite(rounded[300]));
}

TEST_CASE("the noise on embeddings is uniform within its bound", "[quantization]") {
  const op::AddNoise noise{.bound = 0.5F, .random_key = 7};
  std::array<int, 10> bins{};
  for (int row = 0; row < 100; ++row) {
    for (int column = 0; column < 1000; ++column) {
      ++bins.at(static_cast<size_t>(std::floor((noise.at(noise.key_of(row), column) + 0.5F) * 10)));
    }
  }
  for (const int count : bins) CHECK(std::abs(count - 10'000) < 400);
}

}  // namespace
}  // namespace zrun::test
