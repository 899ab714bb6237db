#pragma once

#include "model/layer_context.h"

namespace zrun {

// Adds scale * B(A(dropout(x))) to a layer's output.
struct LoraAdapter {
  ParameterId a;  // [rank, in]
  ParameterId b;  // [out, rank]
  int64_t rank = 0;
  double scale = 1;
  double dropout = 0;
  int64_t mask_number = 0;  // Gives each adapter of a model its own dropout mask.
};

// The adapters of linear layers that read one input. Their hidden values, scale * A(dropout(x)), lie side by
// side. Without dropout, which gives each adapter another input, the A matrices are multiplied as one.
class AdapterGroup {
 public:
  struct Member {
    LoraAdapter adapter;
    Range outputs;  // Its linear layer's columns of the group's output.
    Range ranks;    // Its columns of the hidden values.
  };

  // `kept_hidden` has a column for each rank of each member.
  AdapterGroup(const ModelLayout& layout, std::vector<Member> members, BufferId kept_hidden);

  const std::vector<Member>& members() const { return members_; }
  int64_t ranks() const { return members_.back().ranks.end; }

  // out = adapter(x) + addend, in the members' columns only. `addend` may be absent, or be `out`.
  void forward(const LayerContext& context, const Tensor& x, const Tensor& out, const Tensor& addend) const;
  // As in LinearGroup.
  void input_gradient(const LayerContext& context, const Tensor& d_out, const Tensor& d_x,
                      bool accumulate_d_x) const;
  void weight_gradients(const LayerContext& context, const Tensor& x, const Tensor& d_out) const;

 private:
  // One matmul of A matrices with the input.
  struct Projection {
    ParameterStack a;
    Range ranks;
    DropoutMask mask;
  };

  std::vector<Projection> projections(const LayerContext& context) const;
  // The scale, with dropout's compensation.
  float scale(const LayerContext& context) const;
  bool keeps_hidden(const LayerContext& context) const {
    return static_cast<bool>(context.flat(kept_hidden_));
  }
  Tensor hidden(const LayerContext& context) const;
  Tensor d_hidden(const LayerContext& context) const;
  void project(const LayerContext& context, const Projection& projection, const Tensor& input) const;

  std::vector<Member> members_;
  std::vector<Projection> stacked_;
  BufferId kept_hidden_;
};

// The two passes of an embedding's adapter. As in PEFT, its A is [rank, vocabulary], and it has no dropout.
void add_adapted_embedding(const LayerContext& context, const LoraAdapter& adapter, const Tensor& out);
void write_embedding_adapter_gradients(const LayerContext& context, const LoraAdapter& adapter,
                                       const Tensor& d_out, int64_t padding_token);

}  // namespace zrun
