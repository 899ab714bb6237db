// The settings of one update.
#pragma once

namespace zrun {

// With the meanings that they have in torch.optim.AdamW.
struct AdamW {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

}  // namespace zrun
