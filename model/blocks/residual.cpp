#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {

ResidualBlock::ResidualBlock(const BlockSpec& spec, ModelBuilder& builder) : scale_(spec.scale) {
  const int64_t size = builder.hidden_size();
  const auto make_norm = [&](const NormSpec& norm) {
    return Norm{builder.norm(norm, size), builder.buffer(Lifetime::saved, size)};
  };
  if (spec.norm_before) before_ = make_norm(*spec.norm_before);
  if (spec.norm_after) after_ = make_norm(*spec.norm_after);
  body_ = std::visit([&](const auto& body) { return make_body(body, builder); }, spec.body);
  if (before_ && (after_ || scale_ != 1)) d_body_output_ = builder.buffer(Lifetime::scratch, size);
}

void ResidualBlock::forward(const LayerContext& context, const Tensor& x, const Tensor& out) const {
  const Tensor input = before_ ? context[before_->body_side] : x;
  if (before_) before_->layer.forward(context, x, input);
  // Without a scale, the branch's last kernel adds the residual, which saves a pass over memory.
  const Tensor addend = scale_ == 1 ? x : Tensor{};
  if (after_) {
    const Tensor output = context[after_->body_side];
    body_->forward(context, input, output, {});
    // Even if `out` is not wanted, the norm must run to save its statistic.
    const Tensor unused = context.activations.d_branch.shaped(x.rows, x.columns);
    after_->layer.forward(context, output, out ? out : unused, addend);
  } else {
    body_->forward(context, input, out, addend);
  }
  if (scale_ != 1 && out) context.stream.run(op::Scale{out, out, scale_, x});
}

void ResidualBlock::backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const {
  const Tensor d_branch = context.activations.d_branch.shaped(x.rows, x.columns);
  const Tensor spare = d_body_output_ ? context[*d_body_output_] : d_branch;
  Tensor d_output = d_hidden;
  // A body without norms adds to d_hidden while it reads d_output, so it needs a copy even at scale 1.
  if (scale_ != 1 || (!before_ && !after_)) {
    context.stream.run(op::Scale{d_output, spare, scale_});
    d_output = spare;
  }
  if (after_) {
    after_->layer.backward(context, context[after_->body_side], d_output, spare, false);
    d_output = spare;
  }
  if (!before_) return body_->backward(context, x, d_output, d_hidden, true);
  body_->backward(context, context[before_->body_side], d_output, d_branch, false);
  before_->layer.backward(context, x, d_branch, d_hidden, true);
}

void DecoderLayer::forward(const LayerContext& context, const Tensor& x, const Tensor& out) const {
  if (blocks.empty() && out) context.stream.run(op::Copy{x, out});
  for (size_t i = 0; i < blocks.size(); ++i) {
    blocks[i].forward(context, i == 0 ? x : context[between_blocks[i - 1]],
                      i + 1 == blocks.size() ? out : context[between_blocks[i]]);
  }
}

void DecoderLayer::backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const {
  for (size_t i = blocks.size(); i-- > 0;) {
    blocks[i].backward(context, i == 0 ? x : context[between_blocks[i - 1]], d_hidden);
  }
}

}  // namespace zrun
