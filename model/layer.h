#pragma once

#include "model/modules.h"

namespace zrun {

// One transformer layer, bound to its borrowed unit and to one micro-batch.
class Layer {
 public:
  Layer(const Modules& modules, const DecoderSpec& spec, const DecoderParameters& parameters,
        const Activations& activations, const BatchBuffers& batch, size_t index);

  void forward() const { forward_into(output_); }

  // Restores what the backward pass needs, and skips what only the output needs.
  void recompute() const { forward_into({}); }

  // d_hidden: [tokens, width], the gradient of the output on entry and of the input on return.
  void backward(const Tensor& d_hidden) const;

 private:
  // Attention or the MLP: out = branch(x) + addend, and d_x (+)= the branch's input gradient.
  using Branch = void (Layer::*)(const Tensor& x, const Tensor& out, const Tensor& addend) const;
  using BranchBackward = void (Layer::*)(const Tensor& x, const Tensor& d_out, const Tensor& d_x,
                                         bool accumulate) const;

  Tensor middle() const;
  void forward_into(const Tensor& out) const;
  void sublayer(Branch branch, int norm, const NormActivations& kept, const Tensor& x,
                const Tensor& out) const;
  void sublayer_backward(BranchBackward branch, int norm, const NormActivations& kept, const Tensor& x,
                         const Tensor& d_hidden) const;

  void attention(const Tensor& x, const Tensor& out, const Tensor& addend) const;
  void attention_backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x, bool accumulate) const;
  void mlp(const Tensor& x, const Tensor& out, const Tensor& addend) const;
  void mlp_backward(const Tensor& x, const Tensor& d_out, const Tensor& d_x, bool accumulate) const;

  void project_and_rotate(const LinearParameters& map, std::optional<int> norm, const NormActivations& kept,
                          const Tensor& x, const Tensor& out) const;
  void unrotate(std::optional<int> norm, const NormActivations& kept, const Tensor& gradient) const;
  op::Attention attention_operation() const;
  void attend_with_cache(const op::Attention& attend) const;

  Tensor rows_of(const Tensor& buffer, int64_t width) const {
    return buffer.shaped(batch_.tokens.columns, width);
  }

  const Modules& modules_;
  const LayerSpec& spec_;
  const LayerParameters& parameters_;
  const LayerActivations& kept_;
  const LayerCache& cache_;
  const LayerScratch& scratch_;
  const BatchBuffers& batch_;
  Tensor rope_table_;
  Tensor input_;
  Tensor output_;
};

}  // namespace zrun
