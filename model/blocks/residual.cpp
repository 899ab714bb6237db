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
  std::visit([&](const auto& body) { adopt(make_body(body, builder)); }, spec.body);
  d_input_ = d_output_ = builder.buffer(Lifetime::scratch, size);
  if (before_ && (after_ || scale_ != 1)) d_output_ = builder.buffer(Lifetime::scratch, size);

  if (tokenwise_) builder.confine_block_to_tiles();
  if (before_) builder.confine_to_tiles(before_->body_side);
  builder.confine_to_tiles(d_input_);
  builder.confine_to_tiles(d_output_);
}

Tensor ResidualBlock::normalize_input(const LayerContext& tile, const Tensor& x) const {
  if (!before_) return x;
  before_->layer.forward(tile, x, tile[before_->body_side]);
  return tile[before_->body_side];
}

void ResidualBlock::write_output(const LayerContext& tile, const Tensor& x, const Tensor& out) const {
  const auto run_body = [&](const Tensor& output, const Tensor& addend) {
    if (tokenwise_) return tokenwise_->forward(tile, normalize_input(tile, x), output, addend);
    if (output) mixing_->project_output(tile, output, addend);
  };
  // Without a scale, the branch's last kernel adds the residual, which saves a pass over memory.
  const Tensor addend = scale_ == 1 ? x : Tensor{};
  if (after_) {
    run_body(tile[after_->body_side], {});
    // Even if `out` is not wanted, the norm must run to save its statistic.
    after_->layer.forward(tile, tile[after_->body_side], out ? out : tile[d_output_], addend);
  } else {
    run_body(out, addend);
  }
  if (scale_ != 1 && out) tile.stream.run(op::Scale{out, out, scale_, x});
}

void ResidualBlock::forward(const LayerContext& context, const Tensor& x, const Tensor& out) const {
  if (mixing_) {
    context.for_each_tile([&](const LayerContext& tile) {
      mixing_->project_input(tile, normalize_input(tile, tile.rows_of(x)));
    });
    mixing_->mix(context);
  } else if (context.is_tiled() && !out) {
    return;  // The backward pass recomputes each tile just before it needs it.
  }
  context.for_each_tile(
      [&](const LayerContext& tile) { write_output(tile, tile.rows_of(x), tile.rows_of(out)); });
}

Tensor ResidualBlock::body_output_gradient(const LayerContext& tile, const Tensor& d_hidden) const {
  const Tensor spare = tile[d_output_];
  Tensor d_output = d_hidden;
  // A body without norms adds to d_hidden while it reads d_output, so it needs a copy even at scale 1.
  if (scale_ != 1 || (tokenwise_ && !before_ && !after_)) {
    tile.stream.run(op::Scale{d_output, spare, scale_});
    d_output = spare;
  }
  if (!after_) return d_output;
  after_->layer.backward(tile, tile[after_->body_side], d_output, spare, false);
  return spare;
}

template <class BodyBackward>
void ResidualBlock::add_input_gradient(const LayerContext& tile, const Tensor& x, const Tensor& d_hidden,
                                       const BodyBackward& body_backward) const {
  if (!before_) return body_backward(x, d_hidden, true);
  body_backward(tile[before_->body_side], tile[d_input_], false);
  before_->layer.backward(tile, x, tile[d_input_], d_hidden, true);
}

void ResidualBlock::backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const {
  if (tokenwise_) {
    return context.for_each_tile([&](const LayerContext& tile) {
      if (tile.is_tiled()) write_output(tile, tile.rows_of(x), {});
      const Tensor d_output = body_output_gradient(tile, tile.rows_of(d_hidden));
      add_input_gradient(tile, tile.rows_of(x), tile.rows_of(d_hidden),
                         [&](const Tensor& input, const Tensor& d_input, bool accumulate) {
                           tokenwise_->backward(tile, input, d_output, d_input, accumulate);
                         });
    });
  }
  context.for_each_tile([&](const LayerContext& tile) {
    mixing_->project_output_backward(tile, body_output_gradient(tile, tile.rows_of(d_hidden)));
  });
  mixing_->mix_backward(context);
  context.for_each_tile([&](const LayerContext& tile) {
    if (tile.is_tiled()) normalize_input(tile, tile.rows_of(x));
    add_input_gradient(tile, tile.rows_of(x), tile.rows_of(d_hidden),
                       [&](const Tensor& input, const Tensor& d_input, bool accumulate) {
                         mixing_->project_input_backward(tile, input, d_input, accumulate);
                       });
  });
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
