// The SwiGLU MLP.

#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {
namespace {

class GatedMlpBody final : public TokenwiseBody {
 public:
  GatedMlpBody(const GatedMlpSpec& spec, ModelBuilder& builder)
      : size_(spec.intermediate_size),
        gate_and_up_(builder.linears(builder.hidden_size(), {{spec.gate, size_}, {spec.up, size_}})),
        down_(builder.linears(size_, {{spec.down, builder.hidden_size()}})),
        projected_(builder.buffer(Lifetime::saved, 2 * size_)),
        activated_(builder.buffer(Lifetime::scratch, size_)) {}

  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend) const override {
    gate_and_up_.forward(context, x, context[projected_]);
    if (!out) return;
    context.stream.run(op::SwiGlu{gate(context), up(context), context[activated_]});
    down_.forward(context, context[activated_], out, addend);
  }

  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const override {
    const Tensor activated = context[activated_];
    down_.input_gradient(context, d_out, activated, false);
    // Turns gate and up into their gradients, and recomputes `activated`, which was not saved.
    context.stream.run(op::SwiGluBackward{gate(context), up(context), activated});
    down_.weight_gradients(context, activated, d_out);
    gate_and_up_.backward(context, x, context[projected_], d_x, accumulate_d_x);
  }

  Flops flops(int64_t tokens) const override { return gate_and_up_.flops(tokens) + down_.flops(tokens); }

 private:
  Tensor gate(const LayerContext& context) const { return context[projected_.part({0, size_})]; }
  Tensor up(const LayerContext& context) const { return context[projected_.part({size_, 2 * size_})]; }

  int64_t size_;
  LinearGroup gate_and_up_, down_;
  BufferId projected_, activated_;
};

}  // namespace

std::shared_ptr<const TokenwiseBody> make_body(const GatedMlpSpec& spec, ModelBuilder& builder) {
  return std::make_shared<GatedMlpBody>(spec, builder);
}

}  // namespace zrun
