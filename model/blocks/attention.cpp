// Causal self-attention with grouped KV heads, rope, and optional norms on the queries and keys.

#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {
namespace {

// The path from the block's input to the rotated queries, or to the rotated keys.
struct RotatedProjection {
  RotatedProjection(ModelBuilder& builder, const LinearSpec& spec, int64_t size)
      : linear(builder.linear(spec, builder.hidden_size(), size)),
        rotated(builder.buffer(Lifetime::saved, size)),
        gradient(builder.buffer(Lifetime::scratch, size)),
        projected(rotated) {}

  void add_norm(ModelBuilder& builder, const NormSpec& spec, int64_t groups) {
    norm = builder.norm(spec, rotated.columns / groups, groups);
    projected = builder.buffer(Lifetime::saved, rotated.columns);
  }

  LinearLayer linear;
  BufferId rotated;
  BufferId gradient;
  BufferId projected;  // The same buffer as `rotated` unless there is a norm.
  std::optional<NormLayer> norm;
};

class AttentionBody final : public BlockBody {
 public:
  AttentionBody(const AttentionSpec& spec, ModelBuilder& builder)
      : spec_(spec),
        q_size_(spec.heads * spec.head_size),
        kv_size_(spec.kv_heads * spec.head_size),
        query_(builder, spec.query, q_size_),
        key_(builder, spec.key, kv_size_),
        value_(builder.linear(spec.value, builder.hidden_size(), kv_size_)),
        output_(builder.linear(spec.output, q_size_, builder.hidden_size())),
        rope_table_(builder.rope_table({spec.rope, spec.head_size})),
        v_(builder.buffer(Lifetime::saved, kv_size_)),
        attended_(builder.buffer(Lifetime::saved, q_size_)),
        logsumexp_(builder.buffer(Lifetime::saved, spec.heads, BufferType::f32)),
        d_attended_(builder.buffer(Lifetime::scratch, q_size_)),
        d_v_(builder.buffer(Lifetime::scratch, kv_size_)),
        d_q_sums_(builder.buffer(Lifetime::scratch, q_size_, BufferType::cpu_accumulator)),
        row_dots_(builder.buffer(Lifetime::scratch, spec.heads, BufferType::f32)),
        cached_keys_(builder.buffer(Lifetime::cache, kv_size_)),
        cached_values_(builder.buffer(Lifetime::cache, kv_size_)) {
    if (!spec.norms) return;
    // Checkpoints list these norms last in their layer, and the gradient norm's bits depend on that order.
    builder.at_end_of_layer([this, &builder, norms = *spec.norms] {
      query_.add_norm(builder, norms.query, norms.per_head ? spec_.heads : 1);
      key_.add_norm(builder, norms.key, norms.per_head ? spec_.kv_heads : 1);
    });
  }

  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend) const override {
    for (const RotatedProjection* path : {&query_, &key_}) {
      path->linear.forward(context, x, context[path->projected]);
      if (path->norm) path->norm->forward(context, context[path->projected], context[path->rotated]);
      rotate(context, path->rotated, false);
    }
    value_.forward(context, x, context[v_]);
    attend(context);
    if (out) output_.forward(context, context[attended_], out, addend);
  }

  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const override {
    const bool has_accumulator = context.flat(d_q_sums_).elements() > 0;
    const op::AttentionBackward back{.forward = operation(context),
                                     .d_out = context[d_attended_],
                                     .d_q = context[query_.gradient],
                                     .d_k = context[key_.gradient],
                                     .d_v = context[d_v_],
                                     .d_q_sums = context[has_accumulator ? d_q_sums_ : query_.gradient],
                                     .row_dots = context.flat(row_dots_).shaped(spec_.heads, x.rows)};
    output_.backward(context, back.forward.out, d_out, back.d_out, false);
    context.stream.run(back);
    for (const RotatedProjection* path : {&query_, &key_}) {
      const Tensor gradient = context[path->gradient];
      rotate(context, path->gradient, true);
      if (path->norm) path->norm->backward(context, context[path->projected], gradient, gradient, false);
    }
    query_.linear.backward(context, x, back.d_q, d_x, accumulate_d_x);
    key_.linear.backward(context, x, back.d_k, d_x, true);
    value_.backward(context, x, back.d_v, d_x, true);
  }

  // Each query-key pair under the mask takes part in two matmuls.
  Flops flops(int64_t tokens) const override {
    const int64_t beyond_window = spec_.window > 0 ? std::max<int64_t>(tokens - spec_.window, 0) : 0;
    const double pairs = static_cast<double>((tokens * tokens) - (beyond_window * beyond_window)) / 2;
    const double attention = 4 * pairs * static_cast<double>(q_size_);
    return query_.linear.flops(tokens) + key_.linear.flops(tokens) + value_.flops(tokens) +
           output_.flops(tokens) + Flops{attention, 2 * attention};
  }

 private:
  void rotate(const LayerContext& context, const BufferId& heads, bool inverse) const {
    context.stream.run(op::Rope{context[heads], context.batch.positions,
                                context.activations.rope_tables[rope_table_], spec_.head_size, inverse});
  }

  op::Attention operation(const LayerContext& context) const {
    return {.q = context[query_.rotated],
            .k = context[key_.rotated],
            .v = context[v_],
            .out = context[attended_],
            .logsumexp = context.flat(logsumexp_).shaped(spec_.heads, context.tokens()),
            .sample_starts = context.batch.sample_starts,
            .head_size = spec_.head_size,
            .scale = spec_.scale,
            .window = spec_.window};
  }

  // When sampling, a prefill step fills the KV cache, and a decode step reads it.
  void attend(const LayerContext& context) const {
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
    const Range rows = Range{0, op.k.rows}.shifted(*context.batch.first_cache_row);
    context.stream.run(op::Copy{op.k, cache(cached_keys_).row_range(rows)});
    context.stream.run(op::Copy{op.v, cache(cached_values_).row_range(rows)});
  }

  AttentionSpec spec_;
  int64_t q_size_, kv_size_;
  RotatedProjection query_, key_;
  LinearLayer value_, output_;
  size_t rope_table_;
  BufferId v_, attended_, logsumexp_;
  BufferId d_attended_, d_v_, d_q_sums_, row_dots_;
  BufferId cached_keys_, cached_values_;
};

}  // namespace

std::shared_ptr<const BlockBody> make_body(const AttentionSpec& spec, ModelBuilder& builder) {
  return std::make_shared<AttentionBody>(spec, builder);
}

}  // namespace zrun
