// The SwiGLU MLP.

#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {
namespace {

class GatedMlpBody final : public BlockBody {
 public:
  GatedMlpBody(const GatedMlpSpec& spec, ModelBuilder& builder)
      : gate_(builder.linear(spec.gate, builder.hidden_size(), spec.intermediate_size)),
        up_(builder.linear(spec.up, builder.hidden_size(), spec.intermediate_size)),
        down_(builder.linear(spec.down, spec.intermediate_size, builder.hidden_size())),
        gate_output_(builder.buffer(Lifetime::saved, spec.intermediate_size)),
        up_output_(builder.buffer(Lifetime::saved, spec.intermediate_size)),
        activated_(builder.buffer(Lifetime::scratch, spec.intermediate_size)) {}

  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend) const override {
    const op::SwiGlu activate{context[gate_output_], context[up_output_], context[activated_]};
    gate_.forward(context, x, activate.gate);
    up_.forward(context, x, activate.up);
    if (!out) return;
    context.stream.run(activate);
    down_.forward(context, activate.out, out, addend);
  }

  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const override {
    const Tensor gate = context[gate_output_];
    const Tensor up = context[up_output_];
    const Tensor activated = context[activated_];
    down_.input_gradient(context, d_out, activated, false);
    // Turns gate and up into their gradients, and recomputes `activated`, which was not saved.
    context.stream.run(op::SwiGluBackward{gate, up, activated});
    down_.weight_gradients(context, activated, d_out);
    gate_.backward(context, x, gate, d_x, accumulate_d_x);
    up_.backward(context, x, up, d_x, true);
  }

  Flops flops(int64_t tokens) const override {
    return gate_.flops(tokens) + up_.flops(tokens) + down_.flops(tokens);
  }

 private:
  LinearLayer gate_, up_, down_;
  BufferId gate_output_, up_output_, activated_;
};

}  // namespace

std::shared_ptr<const BlockBody> make_body(const GatedMlpSpec& spec, ModelBuilder& builder) {
  return std::make_shared<GatedMlpBody>(spec, builder);
}

}  // namespace zrun
