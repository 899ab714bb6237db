// One square linear layer, which pruned models have in place of an attention or an MLP.

#include "model/blocks/block.h"
#include "model/parameters.h"

namespace zrun {
namespace {

class LinearBody final : public TokenwiseBody {
 public:
  LinearBody(const LinearSpec& spec, ModelBuilder& builder)
      : linear_(builder.linears(builder.hidden_size(), {{spec, builder.hidden_size()}})) {}

  void forward(const LayerContext& context, const Tensor& x, const Tensor& out,
               const Tensor& addend) const override {
    if (out) linear_.forward(context, x, out, addend);
  }

  void backward(const LayerContext& context, const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                bool accumulate_d_x) const override {
    linear_.backward(context, x, d_out, d_x, accumulate_d_x);
  }

  Flops flops(int64_t tokens) const override { return linear_.flops(tokens); }

 private:
  LinearGroup linear_;
};

}  // namespace

std::shared_ptr<const TokenwiseBody> make_body(const LinearSpec& spec, ModelBuilder& builder) {
  return std::make_shared<LinearBody>(spec, builder);
}

}  // namespace zrun
