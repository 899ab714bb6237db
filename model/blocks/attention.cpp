// Causal self-attention with grouped KV heads, rope, and optional norms on the queries and keys.

#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {
namespace {

// The queries, keys and values, or some of them, as the columns of one buffer.
struct InputProjection {
  LinearGroup linears;
  BufferId output;
  BufferId gradient;
};

// The queries, the keys or the values.
struct Heads {
  BufferId projected;
  BufferId attended;  // What attention reads. It is the same as `projected` unless there is a norm.
  BufferId gradient;
  std::optional<NormLayer> norm;
};

std::vector<InputProjection> make_projections(const AttentionSpec& spec, ModelBuilder& builder) {
  std::vector<InputProjection> projections;
  const auto add = [&](const std::vector<SizedLinear>& layers) {
    LinearGroup linears = builder.linears(builder.hidden_size(), layers);
    const int64_t size = linears.out_features();
    projections.push_back(
        {std::move(linears), builder.buffer(Lifetime::saved, size), builder.buffer(Lifetime::scratch, size)});
  };
  const int64_t kv_size = spec.kv_heads * spec.head_size;
  const std::vector<SizedLinear> all{
      {spec.query, spec.heads * spec.head_size}, {spec.key, kv_size}, {spec.value, kv_size}};
  if (spec.norms && spec.norms->per_head) {
    // A norm of each head needs contiguous heads, and copying them would cost what joining saves.
    for (const SizedLinear& layer : all) add({layer});
  } else {
    add(all);
  }
  return projections;
}

class AttentionBody final : public MixingBody {
 public:
  AttentionBody(const AttentionSpec& spec, ModelBuilder& builder)
      : spec_(spec),
        q_size_(spec.heads * spec.head_size),
        kv_size_(spec.kv_heads * spec.head_size),
        inputs_(make_projections(spec, builder)),
        output_(builder.linears(q_size_, {{spec.output, builder.hidden_size()}})),
        query_(heads_at({0, q_size_})),
        key_(heads_at({q_size_, q_size_ + kv_size_})),
        value_(heads_at({q_size_ + kv_size_, q_size_ + (2 * kv_size_)})),
        rope_table_(builder.rope_table({spec.rope, spec.head_size})),
        mixed_(builder.buffer(Lifetime::saved, q_size_)),
        logsumexp_(builder.buffer(Lifetime::saved, spec.heads, BufferType::f32)),
        d_mixed_(builder.buffer(Lifetime::scratch, q_size_)),
        d_q_sums_(builder.buffer(Lifetime::scratch, q_size_, BufferType::cpu_accumulator)),
        row_dots_(builder.buffer(Lifetime::scratch, spec.heads, BufferType::f32)),
        cached_keys_(builder.buffer(Lifetime::cache, kv_size_)),
        cached_values_(builder.buffer(Lifetime::cache, kv_size_)) {
    if (!spec.norms) return;
    query_.attended = builder.buffer(Lifetime::saved, q_size_);
    key_.attended = builder.buffer(Lifetime::saved, kv_size_);
    // Checkpoints list these norms last in their layer, and the gradient norm's bits depend on that order.
    builder.at_end_of_layer([this, &builder, norms = *spec.norms] {
      const auto make_norm = [&](const NormSpec& norm, int64_t size) {
        return norms.per_head ? builder.norm(norm, spec_.head_size, size / spec_.head_size)
                              : builder.norm(norm, size);
      };
      query_.norm = make_norm(norms.query, q_size_);
      key_.norm = make_norm(norms.key, kv_size_);
    });
  }

  void project_input(const LayerContext& context, const Tensor& x) const override {
    for (const InputProjection& input : inputs_) input.linears.forward(context, x, context[input.output]);
    for (const Heads* heads : {&query_, &key_}) {
      if (heads->norm) heads->norm->forward(context, context[heads->projected], context[heads->attended]);
    }
    rotate(context, query_.attended, key_.attended, false);
  }

  // When sampling, a prefill step fills the KV cache, and a decode step reads it.
  void mix(const LayerContext& context) const override {
    const op::Attention op = operation(context);
    const auto cache = [&](const BufferId& id) {
      return context.flat(id).shaped(context.flat(id).elements() / kv_size_, kv_size_);
    };
    if (context.batch.cache_rows) {
      return context.stream.run(op::CachedAttention{op.q, op.k, op.v, op.out, cache(cached_keys_),
                                                    cache(cached_values_), context.batch.cache_rows,
                                                    op.head_size, op.scale, op.window});
    }
    context.stream.run(op);
    if (!context.batch.first_cache_row) return;
    const Range rows = context.rows.shifted(*context.batch.first_cache_row);
    context.stream.run(op::Convert{op.k, cache(cached_keys_).row_range(rows)});
    context.stream.run(op::Convert{op.v, cache(cached_values_).row_range(rows)});
  }

  void project_output(const LayerContext& context, const Tensor& out, const Tensor& addend) const override {
    output_.forward(context, context[mixed_], out, addend);
  }

  void project_output_backward(const LayerContext& context, const Tensor& d_out) const override {
    output_.backward(context, context[mixed_], d_out, context[d_mixed_], false);
  }

  void mix_backward(const LayerContext& context) const override {
    const bool has_accumulator = context.flat(d_q_sums_).elements() > 0;
    context.stream.run(
        op::AttentionBackward{.forward = operation(context),
                              .d_out = context[d_mixed_],
                              .d_q = context[query_.gradient],
                              .d_k = context[key_.gradient],
                              .d_v = context[value_.gradient],
                              .d_q_sums = context[has_accumulator ? d_q_sums_ : query_.gradient],
                              .row_dots = by_head(context, row_dots_)});
  }

  void project_input_backward(const LayerContext& context, const Tensor& x, const Tensor& d_x,
                              bool accumulate_d_x) const override {
    // Without norms, the rotation gives the projection's gradient, and can sum it for the biases on its way.
    const Tensor d_bias =
        spec_.norms ? Tensor{} : inputs_.front().linears.bias_gradient(context, q_size_ + kv_size_);
    rotate(context, query_.gradient, key_.gradient, true, d_bias);
    for (const Heads* heads : {&query_, &key_}) {
      const Tensor gradient = context[heads->gradient];
      if (heads->norm) heads->norm->backward(context, context[heads->projected], gradient, gradient, false);
    }
    for (const InputProjection& input : inputs_) {
      input.linears.input_gradient(context, context[input.gradient], d_x,
                                   std::exchange(accumulate_d_x, true));
      input.linears.weight_gradients(context, x, context[input.gradient], d_bias.columns);
    }
  }

  // Each query-key pair under the mask takes part in two matmuls.
  Flops flops(int64_t tokens) const override {
    const int64_t beyond_window = spec_.window > 0 ? std::max<int64_t>(tokens - spec_.window, 0) : 0;
    const double pairs = static_cast<double>((tokens * tokens) - (beyond_window * beyond_window)) / 2;
    const double attention = 4 * pairs * static_cast<double>(q_size_);
    Flops sum = output_.flops(tokens) + Flops{attention, 2 * attention};
    for (const InputProjection& input : inputs_) sum = sum + input.linears.flops(tokens);
    return sum;
  }

 private:
  // `columns` count through the outputs of all input projections.
  Heads heads_at(Range columns) const {
    auto input = inputs_.begin();
    for (; columns.end > input->linears.out_features(); ++input) {
      columns = columns.shifted(-input->linears.out_features());
    }
    return {input->output.part(columns), input->output.part(columns), input->gradient.part(columns)};
  }

  // Where the keys follow the queries in one buffer, they are just more heads to rotate. Only then may there
  // be `column_sums`.
  void rotate(const LayerContext& context, const BufferId& queries, const BufferId& keys, bool inverse,
              const Tensor& column_sums = {}) const {
    const auto run = [&](const BufferId& heads) {
      context.stream.run(op::Rope{context[heads], context.batch.positions.slice(context.rows),
                                  context.activations.rope_tables[rope_table_], spec_.head_size, inverse,
                                  column_sums, context.gradients.accumulate});
    };
    if (queries.index == keys.index) return run({queries.index, {queries.columns.begin, keys.columns.end}});
    run(queries);
    run(keys);
  }

  Tensor by_head(const LayerContext& context, const BufferId& id) const {
    return context.flat(id).shaped(spec_.heads, context.rows.size());
  }

  op::Attention operation(const LayerContext& context) const {
    return {.q = context[query_.attended],
            .k = context[key_.attended],
            .v = context[value_.attended],
            .out = context[mixed_],
            .logsumexp = by_head(context, logsumexp_),
            .sample_starts = context.batch.sample_starts,
            .head_size = spec_.head_size,
            .scale = spec_.scale,
            .window = spec_.window};
  }

  AttentionSpec spec_;
  int64_t q_size_, kv_size_;
  std::vector<InputProjection> inputs_;
  LinearGroup output_;
  Heads query_, key_, value_;
  size_t rope_table_;
  BufferId mixed_, logsumexp_;
  BufferId d_mixed_, d_q_sums_, row_dots_;
  BufferId cached_keys_, cached_values_;
};

}  // namespace

std::shared_ptr<const MixingBody> make_body(const AttentionSpec& spec, ModelBuilder& builder) {
  return std::make_shared<AttentionBody>(spec, builder);
}

}  // namespace zrun
