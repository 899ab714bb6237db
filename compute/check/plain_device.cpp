#include "compute/check/plain_device.h"

#include <new>
#include <numbers>

#include "compute/check/bench.h"
#include "core/int8_blocks.h"
#include "core/quantized_weights.h"

#include "compute/element_math.h"

namespace zrun::check {
namespace {

float load(const Tensor& tensor, int64_t row, int64_t column) {
  return tensor.type == DType::bf16 ? widen(tensor.row<Bf16>(row)[column]) : tensor.row<float>(row)[column];
}

void store(const Tensor& tensor, int64_t row, int64_t column, double value) {
  if (tensor.type == DType::bf16) {
    tensor.row<Bf16>(row)[column] = round_to_bf16(static_cast<float>(value));
  } else {
    tensor.row<float>(row)[column] = static_cast<float>(value);
  }
}

// Operations read copies of their inputs, so an output may alias an input.
Matrix copy_of(const Tensor& tensor, bool transposed = false) {
  Matrix matrix = transposed ? Matrix(tensor.columns, tensor.rows) : Matrix(tensor.rows, tensor.columns);
  for (int64_t i = 0; i < tensor.rows; ++i) {
    for (int64_t j = 0; j < tensor.columns; ++j) {
      (transposed ? matrix(j, i) : matrix(i, j)) = load(tensor, i, j);
    }
  }
  return matrix;
}

// Sets each element to element(row, column), plus that of `addend` if there is one.
template <class Element>
void fill(const Tensor& out, const Element& element, const Tensor& addend = {}) {
  for (int64_t i = 0; i < out.rows; ++i) {
    for (int64_t j = 0; j < out.columns; ++j) {
      const double value = element(i, j);
      store(out, i, j, addend ? value + load(addend, i, j) : value);
    }
  }
}

template <class Term>
double sum_over(int64_t count, const Term& term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

Tensor present_if(bool condition, const Tensor& tensor) { return condition ? tensor : Tensor{}; }
int64_t index_at(const Tensor& indices, int64_t position) { return indices.row<int32_t>()[position]; }
double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void execute(const op::Zero& op) {
  fill(op.out, [](int64_t, int64_t) { return 0.0; });
}

void execute(const op::Copy& op) { std::copy_n(op.in.data, op.in.bytes(), op.out.data); }

void execute(const op::Convert& op) { fill(op.out, copy_of(op.in)); }

void execute(const op::Dequantize& op) {
  const int64_t size = traits_of(op.in.type).block_elements;
  visit_weight_blocks(op.in.type, op.in.data, [&](const auto* blocks) {
    fill(op.out.shaped(1, op.out.elements()), [&](int64_t, int64_t i) {
      const auto index = static_cast<int>(i % size);
      return blocks[i / size].level(index, weight_levels) * blocks[i / size].scale_at(index, weight_levels);
    });
  });
}

void execute(const op::AddNoise& op) {
  fill(op.out, [&](int64_t i, int64_t j) { return op.at(op.key_of(i), j); }, op.out);
}

void execute(const op::Matmul& op) {
  const Matrix a = copy_of(op.a, op.transpose == Transpose::a);
  const Matrix b = copy_of(op.b, op.transpose == Transpose::b);
  Matrix product(a.rows, b.columns);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t k = 0; k < a.columns; ++k) {
      for (int64_t j = 0; j < b.columns; ++j) product(i, j) += a(i, k) * b(k, j);
    }
  }
  const auto element = [&](int64_t i, int64_t j) {
    return (op.alpha * product(i, j)) + (op.bias ? load(op.bias, 0, j) : 0);
  };
  fill(op.out, element, op.addend);
}

void execute(const op::SumColumns& op) {
  const auto column_sum = [&](int64_t, int64_t j) {
    return sum_over(op.in.rows, [&](int64_t i) { return load(op.in, i, j); });
  };
  fill(op.out, column_sum, present_if(op.accumulate, op.out));
}

void execute(const op::GatherRows& op) {
  fill(op.out, [&](int64_t i, int64_t j) { return load(op.table, index_at(op.indices, i), j); });
}

void execute(const op::ScatterAddRows& op) {
  Matrix table = copy_of(op.table);
  for (int64_t i = 0; i < op.in.rows; ++i) {
    const int64_t index = index_at(op.indices, i);
    if (index == op.skipped_index) continue;
    for (int64_t j = 0; j < op.in.columns; ++j) table(index, j) += load(op.in, i, j);
  }
  fill(op.table, table);
}

void execute(const op::RmsNorm& op) {
  Matrix x = copy_of(op.x);
  for (int64_t i = 0; i < x.rows; ++i) {
    const double squares = sum_over(x.columns, [&](int64_t j) { return x(i, j) * x(i, j); });
    const double scale = 1 / std::sqrt((squares / static_cast<double>(x.columns)) + op.epsilon);
    store(op.inverse_rms, 0, i, scale);
    for (int64_t j = 0; j < x.columns; ++j) x(i, j) *= scale * load(op.weight, 0, j);
  }
  fill(op.out, x, op.addend);
}

void execute(const op::RmsNormBackward& op) {
  const Matrix x = copy_of(op.x);
  const Matrix weight = copy_of(op.weight);
  const Matrix d_out = copy_of(op.d_out);
  Matrix d_x(x.rows, x.columns);
  Matrix d_weight(1, x.columns);
  for (int64_t i = 0; i < x.rows; ++i) {
    const double scale = load(op.inverse_rms, 0, i);
    const double overlap =
        sum_over(x.columns, [&](int64_t j) { return d_out(i, j) * weight(0, j) * x(i, j); }) /
        static_cast<double>(x.columns);
    for (int64_t j = 0; j < x.columns; ++j) {
      d_x(i, j) = (scale * d_out(i, j) * weight(0, j)) - (scale * scale * scale * x(i, j) * overlap);
      d_weight(0, j) += d_out(i, j) * x(i, j) * scale;
    }
  }
  fill(op.d_x, d_x, present_if(op.accumulate_d_x, op.d_x));
  if (op.d_weight) fill(op.d_weight, d_weight, present_if(op.accumulate_d_weight, op.d_weight));
}

void execute(const op::Rope& op) {
  const Matrix x = copy_of(op.x);
  const int64_t half = op.table.columns / 2;
  fill(op.x, [&](int64_t i, int64_t j) {
    const int64_t position = index_at(op.positions, i);
    const int64_t channel = j % op.head_size;
    if (channel >= 2 * half) return x(i, j);
    const double partner = channel < half ? -x(i, j + half) : x(i, j - half);
    return (x(i, j) * load(op.table, position, channel % half)) +
           ((op.inverse ? -partner : partner) * load(op.table, position, half + (channel % half)));
  });
  if (op.column_sums) execute(op::SumColumns{op.x, op.column_sums, op.accumulate_sums});
}

// The softmax of one head of one query, over all the keys that it sees.
struct AttentionRow {
  int64_t query = 0;
  int64_t column = 0;     // Where the head starts in q.
  int64_t kv_column = 0;  // And in k and v.
  Range keys;
  std::vector<double> probabilities;  // By key.
  double logsumexp = 0;
};

template <class Visit>
void for_each_row(const op::Attention& op, const Matrix& q, const Matrix& k, const Visit& visit) {
  const std::span starts(op.sample_starts.row<int32_t>(), op.sample_starts.columns);
  const int64_t size = op.head_size;
  const int64_t window = op.window > 0 ? op.window : q.rows;
  AttentionRow row{.probabilities = std::vector<double>(q.rows)};
  for (row.query = 0; row.query < q.rows; ++row.query) {
    const int64_t start = *(std::ranges::upper_bound(starts, row.query) - 1);
    row.keys = {std::max(start, row.query - window + 1), row.query + 1};
    const std::span seen = std::span(row.probabilities).subspan(row.keys.begin, row.keys.size());
    for (row.column = 0; row.column < q.columns; row.column += size) {
      row.kv_column = row.column / size / (q.columns / k.columns) * size;
      for (int64_t key = row.keys.begin; key < row.keys.end; ++key) {
        const auto term = [&](int64_t i) { return q(row.query, row.column + i) * k(key, row.kv_column + i); };
        row.probabilities[key] = sum_over(size, term) * op.scale;
      }
      const double largest = std::ranges::max(seen);
      double sum = 0;
      for (double& value : seen) sum += value = std::exp(value - largest);
      for (double& value : seen) value /= sum;
      row.logsumexp = largest + std::log(sum);
      visit(row);
    }
  }
}

void execute(const op::Attention& op) {
  const Matrix v = copy_of(op.v);
  Matrix out(op.q.rows, op.q.columns);
  for_each_row(op, copy_of(op.q), copy_of(op.k), [&](const AttentionRow& row) {
    store(op.logsumexp, row.column / op.head_size, row.query, row.logsumexp);
    for (int64_t key = row.keys.begin; key < row.keys.end; ++key) {
      for (int64_t i = 0; i < op.head_size; ++i) {
        out(row.query, row.column + i) += row.probabilities[key] * v(key, row.kv_column + i);
      }
    }
  });
  fill(op.out, out);
}

void execute(const op::CachedAttention& op) {
  for (int64_t sequence = 0; sequence < op.q.rows; ++sequence) {
    const CacheRows rows = op.cache_rows.row<CacheRows>()[sequence];
    for (int64_t j = 0; j < op.k.columns; ++j) {
      store(op.keys, rows.response_end - 1, j, load(op.k, sequence, j));
      store(op.values, rows.response_end - 1, j, load(op.v, sequence, j));
    }
    std::vector<int64_t> seen;
    for (int64_t row = rows.prompt_begin; row < rows.prompt_end; ++row) seen.push_back(row);
    for (int64_t row = rows.response_begin; row < rows.response_end; ++row) seen.push_back(row);
    if (op.window > 0 && op.window < std::ssize(seen)) seen.erase(seen.begin(), seen.end() - op.window);

    const int64_t size = op.head_size;
    std::vector<double> weights(seen.size());
    for (int64_t column = 0; column < op.q.columns; column += size) {
      const int64_t kv_column = column / size / (op.q.columns / op.k.columns) * size;
      std::ranges::transform(seen, weights.begin(), [&](int64_t row) {
        const auto term = [&](int64_t i) {
          return double{load(op.q, sequence, column + i)} * load(op.keys, row, kv_column + i);
        };
        return std::exp(sum_over(size, term) * op.scale);
      });
      const double total = std::reduce(weights.begin(), weights.end());
      fill(op.out.block({sequence, sequence + 1}, {column, column + size}), [&](int64_t, int64_t j) {
        const auto term = [&](int64_t i) { return weights[i] * load(op.values, seen[i], kv_column + j); };
        return sum_over(std::ssize(seen), term) / total;
      });
    }
  }
}

// Works from q, k and v alone, so that it shares no shortcut with the kernels that it checks.
void execute(const op::AttentionBackward& op) {
  const int64_t size = op.forward.head_size;
  const Matrix q = copy_of(op.forward.q);
  const Matrix k = copy_of(op.forward.k);
  const Matrix v = copy_of(op.forward.v);
  const Matrix d_out = copy_of(op.d_out);
  Matrix d_q(q.rows, q.columns);
  Matrix d_k(k.rows, k.columns);
  Matrix d_v(k.rows, k.columns);
  std::vector<double> d_probabilities(q.rows);
  for_each_row(op.forward, q, k, [&](const AttentionRow& row) {
    double mean = 0;
    for (int64_t key = row.keys.begin; key < row.keys.end; ++key) {
      d_probabilities[key] = sum_over(
          size, [&](int64_t i) { return d_out(row.query, row.column + i) * v(key, row.kv_column + i); });
      mean += row.probabilities[key] * d_probabilities[key];
    }
    for (int64_t key = row.keys.begin; key < row.keys.end; ++key) {
      const double d_score = row.probabilities[key] * (d_probabilities[key] - mean) * op.forward.scale;
      for (int64_t i = 0; i < size; ++i) {
        d_v(key, row.kv_column + i) += row.probabilities[key] * d_out(row.query, row.column + i);
        d_q(row.query, row.column + i) += d_score * k(key, row.kv_column + i);
        d_k(key, row.kv_column + i) += d_score * q(row.query, row.column + i);
      }
    }
  });
  fill(op.d_q, d_q);
  fill(op.d_k, d_k);
  fill(op.d_v, d_v);
}

void execute(const op::Scale& op) {
  fill(op.out, [&](int64_t i, int64_t j) {
    const double kept = op.mask.keeps(op.mask.key_of(i), j) ? double{load(op.in, i, j)} * op.factor : 0;
    return kept + (op.addend ? load(op.addend, i, j) : 0);
  });
}

void execute(const op::SwiGlu& op) {
  const Matrix gate = copy_of(op.gate);
  fill(op.out, [&](int64_t i, int64_t j) { return gate(i, j) * sigmoid(gate(i, j)) * load(op.up, i, j); });
}

void execute(const op::SwiGluBackward& op) {
  for (int64_t i = 0; i < op.gate.rows; ++i) {
    for (int64_t j = 0; j < op.gate.columns; ++j) {
      const double gate = load(op.gate, i, j);
      const double up = load(op.up, i, j);
      const double d_out = load(op.d_out, i, j);
      const double share = sigmoid(gate);
      store(op.gate, i, j, share * (1 + (gate * (1 - share))) * up * d_out);
      store(op.up, i, j, gate * share * d_out);
      store(op.d_out, i, j, gate * share * up);
    }
  }
}

void execute(const op::CrossEntropy& op) {
  const Matrix logits = copy_of(op.logits);
  for (int64_t i = 0; i < logits.rows; ++i) {
    const int64_t target = index_at(op.targets, i);
    const double largest =
        std::ranges::max(std::span(logits.values).subspan(i * logits.columns, logits.columns));
    const double logsumexp =
        largest +
        std::log(sum_over(logits.columns, [&](int64_t j) { return std::exp(logits(i, j) - largest); }));
    store(op.losses, 0, i, logsumexp - logits(i, target));
    const double scale = double{op.scale} * (op.weights ? load(op.weights, 0, i) : 1);
    for (int64_t j = 0; j < op.d_logits.columns; ++j) {
      store(op.d_logits, i, j, scale * (std::exp(logits(i, j) - logsumexp) - (j == target ? 1 : 0)));
    }
  }
}

// This sorts, whereas the kernels bisect.
int32_t plain_draw(std::vector<double> weights, op::TokenFilter filter, int32_t draw) {
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const auto drop_below = [&](double least) {
    for (double& weight : weights) weight = weight < least ? 0 : weight;
  };
  const double largest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp((weight - largest) * filter.sharpness);
  if (std::isnan(total())) return -1;

  std::vector<double> sorted = weights;
  std::ranges::sort(sorted, std::greater{});
  if (filter.top_k > 0) drop_below(sorted[std::min(filter.top_k, std::ssize(sorted)) - 1]);
  if (filter.top_p < 1) {
    size_t kept = 0;
    for (double wanted = total() * filter.top_p; wanted > 0; ++kept) wanted -= sorted[kept];
    drop_below(sorted[kept - 1]);
  }
  std::partial_sum(weights.begin(), weights.end(), sorted.begin());
  return static_cast<int32_t>(std::ranges::upper_bound(sorted, total() * draw * 0x1p-31) - sorted.begin());
}

void execute(const op::DrawTokens& op) {
  for (int64_t i = 0; i < op.logits.rows; ++i) {
    op.tokens.row<int32_t>()[i] =
        plain_draw(copy_of(op.logits.row_range({i, i + 1})).values, op.filter, op.draws.row<int32_t>()[i]);
  }
}

void execute(const op::Fold& op) {
  fill(op.sum, [&](int64_t, int64_t j) {
    float sum = op.accumulate ? load(op.sum, 0, j) : 0;
    for (int64_t i = 0; i < op.pieces.rows; ++i) {
      sum += op.own_piece && i == op.own_row ? load(op.own_piece, 0, j) : load(op.pieces, i, j);
      if (op.sum.type == DType::bf16) {
        sum = widen(round_stochastically(sum, op.noise.at(op.noise.key_of(i), j)));
      }
    }
    return sum;
  });
}

void execute(const op::SumRowSquares& op) {
  const Matrix in = copy_of(op.in);
  for (int64_t i = 0; i < in.rows; ++i) {
    store(op.out, 0, i, sum_over(in.columns, [&](int64_t j) { return in(i, j) * in(i, j); }));
  }
}

void execute(const op::Sum& op) {
  store(op.out, 0, 0, sum_over(op.in.elements(), [&](int64_t i) { return load(op.in, 0, i); }));
}

std::vector<float> decoded(const Tensor& vector) {
  std::vector<float> values(vector.columns);
  decode_floats(vector.type, {vector.data, static_cast<size_t>(vector.bytes())}, values);
  return values;
}

void store_with_noise(const Tensor& to, std::span<const float> values, bool is_signed,
                      const std::function<uint32_t(int64_t)>& noise) {
  for_each_chunk({0, to.columns}, int8_block_elements, [&](Range part) {
    uint32_t largest = 0;
    for (int64_t i = part.begin; i < part.end; ++i) largest = std::max(largest, int8::magnitude(values[i]));
    for (int64_t i = part.begin; i < part.end; ++i) {
      if (to.type == DType::int8) {
        Int8Block& block = to.row<Int8Block>()[i / int8_block_elements];
        block.scale = int8::scale_for(largest, is_signed);
        block.codes.at(i - part.begin) = static_cast<uint8_t>(int8::encode(values[i], block.scale, noise(i)));
      } else {
        store(to, 0, i,
              to.type == DType::bf16 ? widen(round_stochastically(values[i], noise(i))) : values[i]);
      }
    }
  });
}

void execute(const op::AdamW& op) {
  const Tensor& precise = op.master ? op.master : op.weights;
  std::vector<float> weights = decoded(precise);
  std::vector<float> means = decoded(op.exp_avg);
  std::vector<float> squares = decoded(op.exp_avg_sq);
  for (int64_t i = 0; i < op.gradient.columns; ++i) {
    if (op.master) weights[i] = master_unless_edited(weights[i], load(op.weights, 0, i));
    const AdamWElement next =
        adamw_update({weights[i], means[i], squares[i]}, load(op.gradient, 0, i), op.coefficients);
    weights[i] = next.weight;
    means[i] = next.exp_avg;
    squares[i] = next.exp_avg_sq;
    if (op.master) store(op.weights, 0, i, next.weight);
  }
  const auto noise = [&](int64_t i) {
    return random_bits(op.random_key, static_cast<uint32_t>(op.first_element + i));
  };
  store_with_noise(precise, weights, true, [&](int64_t i) { return noise(i).first >> 16; });
  store_with_noise(op.exp_avg, means, true, [&](int64_t i) { return noise(i).second >> 16; });
  store_with_noise(op.exp_avg_sq, squares, false, [&](int64_t i) { return noise(i).second & 0xffffU; });
}

void execute(const op::RandomNormal& op) {
  fill(op.out, [&](int64_t, int64_t i) {
    const RandomBits bits = random_bits(op.random_key, static_cast<uint32_t>(op.first_element + i));
    const double radius = std::sqrt(-2 * std::log(double{to_unit_interval(bits.first)}));
    return op.deviation * radius * std::cos(2 * std::numbers::pi * to_unit_interval(bits.second));
  });
}

class PlainStream final : public Stream {
 public:
  void run(const Operation& operation) override {
    std::visit([](const auto& arguments) { execute(arguments); }, operation);
  }
  void call(std::function<void()> host_function) override { host_function(); }

  void upload(std::span<const std::byte> bytes, const Tensor& to) override {
    expect(to.contiguous() && to.bytes() == std::ssize(bytes), "an upload that fills its tensor");
    std::ranges::copy(bytes, to.data);
  }

  void download(const Tensor& from, std::span<std::byte> bytes) override {
    expect(from.contiguous() && from.bytes() == std::ssize(bytes), "a download of a whole tensor");
    std::copy_n(from.data, bytes.size(), bytes.data());
  }

  // No work is ever pending.
  void record(Event& /*event*/) override {}
  void wait(const Event& /*event*/) override {}
  void synchronize() override {}
};

class PlainDevice final : public Device {
 public:
  std::string description() const override { return "plain loops"; }

  DeviceMemory allocate(int64_t bytes) override {
    static constexpr auto alignment = static_cast<std::align_val_t>(4096);
    return {static_cast<std::byte*>(::operator new(bytes, alignment)),
            [](std::byte* data) { ::operator delete(data, alignment); }};
  }

  std::unique_ptr<Stream> make_stream(StreamRole /*role*/) override {
    return std::make_unique<PlainStream>();
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<Event>(); }
};

}  // namespace

std::unique_ptr<Device> make_plain_device() { return std::make_unique<PlainDevice>(); }

}  // namespace zrun::check
