#pragma once

#include "model/linear_group.h"

// A body is what a residual block computes between its norms. Each kind has one file in this folder, and its
// constructor asks the ModelBuilder for parameters and buffers. Tensors are [context.rows, hidden_size].
//
// A body need not know about tiles. The block calls its token-wise functions once for each tile, and the
// context then gives that tile's rows of each buffer.
namespace zrun {

class ModelBuilder;

// A body in which no token depends on another, such as an MLP. With tiling, its buffers hold one tile.
class TokenwiseBody {
 public:
  virtual ~TokenwiseBody() = default;

  // out = body(x) + addend. `addend` may be absent. So may `out`, when the body is recomputed: only the saved
  // buffers must then be filled.
  virtual void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
                       const Tensor& addend) const = 0;
  // Writes the gradients of all its trained parameters, and may overwrite its saved buffers.
  virtual void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                        bool accumulate_d_x) const = 0;
  // For one sample of this length.
  virtual Flops flops(int64_t tokens) const = 0;
};

// A body that mixes the tokens of a sample, such as attention, between two token-wise projections. The three
// stages pass values in its buffers, which always hold all tokens.
class MixingBody {
 public:
  virtual ~MixingBody() = default;

  virtual void project_input(const LayerContext& context, const Tensor& x) const = 0;
  // Its context has all tokens.
  virtual void mix(const LayerContext& context) const = 0;
  // out = projection + addend. `addend` may be absent. A recomputation may leave this stage out.
  virtual void project_output(const LayerContext& context, const Tensor& out, const Tensor& addend) const = 0;

  // Each writes the gradients of its stage's trained parameters.
  virtual void project_output_backward(const LayerContext& context, const Tensor& d_out) const = 0;
  virtual void mix_backward(const LayerContext& context) const = 0;
  virtual void project_input_backward(const LayerContext& context, const Tensor& x, const Tensor& d_x,
                                      bool accumulate_d_x) const = 0;
  // For one sample of this length.
  virtual Flops flops(int64_t tokens) const = 0;
};

// One for each alternative of BodySpec.
std::shared_ptr<const MixingBody> make_body(const AttentionSpec& spec, ModelBuilder& builder);
std::shared_ptr<const TokenwiseBody> make_body(const GatedMlpSpec& spec, ModelBuilder& builder);
std::shared_ptr<const TokenwiseBody> make_body(const LinearSpec& spec, ModelBuilder& builder);

// out = x + scale * norm_after(body(norm_before(x)))
class ResidualBlock {
 public:
  ResidualBlock(const BlockSpec& spec, ModelBuilder& builder);

  // `out` may be absent, as in TokenwiseBody::forward.
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out) const;
  // `d_hidden` is the gradient of the output on entry, and of `x` on return.
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const;
  Flops flops(int64_t tokens) const { return mixing_ ? mixing_->flops(tokens) : tokenwise_->flops(tokens); }

 private:
  struct Norm {
    NormLayer layer;
    BufferId body_side;  // The body's input or output.
  };

  void adopt(std::shared_ptr<const TokenwiseBody> body) { tokenwise_ = std::move(body); }
  void adopt(std::shared_ptr<const MixingBody> body) { mixing_ = std::move(body); }

  // These work on one tile, and take its rows.
  Tensor normalize_input(const LayerContext& tile, const Tensor& x) const;
  void write_output(const LayerContext& tile, const Tensor& x, const Tensor& out) const;
  Tensor body_output_gradient(const LayerContext& tile, const Tensor& d_hidden) const;
  // Calls body_backward(input, d_input, accumulate_d_input), and adds the gradient of `x` to `d_hidden`.
  template <class BodyBackward>
  void add_input_gradient(const LayerContext& tile, const Tensor& x, const Tensor& d_hidden,
                          const BodyBackward& body_backward) const;

  std::optional<Norm> before_;
  std::shared_ptr<const TokenwiseBody> tokenwise_;  // A block has one of these two.
  std::shared_ptr<const MixingBody> mixing_;
  std::optional<Norm> after_;
  float scale_;
  BufferId d_input_;   // The gradient of the body's input.
  BufferId d_output_;  // That of its output. It is the same buffer unless both are needed.
};

// A copy of one of a block's groups.
struct BlockLinears {
  size_t block = 0;
  LinearGroup group;
};

// Residual blocks in sequence, whose parameters form one unit of the engine.
struct DecoderLayer {
  // `out` may be absent, as in TokenwiseBody::forward.
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out) const;
  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_hidden) const;

  int unit = 0;
  std::vector<ResidualBlock> blocks;
  std::vector<BufferId> between_blocks;  // The output of each block but the last.
  std::vector<BufferSpec> buffers;       // All that the layer needs.
  std::vector<BlockLinears> linears;
};

}  // namespace zrun
