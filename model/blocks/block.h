#pragma once

#include "model/modules.h"

namespace zrun {

class ModelBuilder;

// What a residual block computes between its norms. Each kind has one file in this folder, and its
// constructor asks the ModelBuilder for parameters and buffers. All tensors are [tokens, hidden_size].
class BlockBody {
 public:
  virtual ~BlockBody() = default;

  // out = body(x) + addend. `addend` may be absent. So may `out`, when the layer is recomputed: only the
  // saved buffers must then be filled.
  virtual void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                       const Tensor& addend) const = 0;
  // Writes the gradients of all its trained parameters, and may overwrite its saved buffers.
  virtual void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                        bool accumulate_d_x) const = 0;
  // For one sample of this length.
  virtual Flops flops(int64_t tokens) const = 0;
};

// One for each alternative of BodySpec.
std::shared_ptr<const BlockBody> make_body(const AttentionSpec& spec, ModelBuilder& builder);
std::shared_ptr<const BlockBody> make_body(const GatedMlpSpec& spec, ModelBuilder& builder);
std::shared_ptr<const BlockBody> make_body(const LinearSpec& spec, ModelBuilder& builder);

// out = x + scale * norm_after(body(norm_before(x)))
class ResidualBlock {
 public:
  ResidualBlock(const BlockSpec& spec, ModelBuilder& builder);

  // `out` may be absent, as in BlockBody::forward.
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out) const;
  // `d_hidden` is the gradient of the output on entry, and of `x` on return.
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const;
  Flops flops(int64_t tokens) const { return body_->flops(tokens); }

 private:
  struct Norm {
    NormLayer layer;
    BufferId body_side;  // The body's input or output.
  };

  std::optional<Norm> before_;
  std::shared_ptr<const BlockBody> body_;
  std::optional<Norm> after_;
  float scale_;
  std::optional<BufferId> d_body_output_;  // Only if Activations::d_branch is needed for the body's input.
};

// Residual blocks in sequence, whose parameters form one unit of the engine.
struct DecoderLayer {
  // `out` may be absent, as in BlockBody::forward.
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out) const;
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const;

  int unit = 0;
  std::vector<ResidualBlock> blocks;
  std::vector<BufferId> between_blocks;  // The output of each block but the last.
  std::vector<BufferId> buffers;         // All that the layer needs.
  int64_t adapters = 0;
};

}  // namespace zrun
