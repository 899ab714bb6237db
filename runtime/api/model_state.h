#pragma once

#include <zrun/model.h>

#include "data/tokenizer/tokenizer.h"
#include "runtime/api/state.h"
#include "runtime/session/hardware/hardware.h"
#include "runtime/session/inputs/base_model.h"
#include "runtime/session/replica.h"

namespace zrun::detail {

struct ModelState {
  Communicator& ranks() const { return *optimizer->state().job->communicator; }
  int64_t micro_batch_tokens() const { return options.micro_batch_size * options.sequence_len; }

  ModelOptions options;
  std::unique_ptr<BaseModel> base;
  Tokens stop_tokens;
  std::optional<Tokenizer> tokenizer;  // Read at its first use, because a model need not have one.
  std::unique_ptr<Hardware> hardware;
  std::unique_ptr<Replica> replica;
  std::unique_ptr<Optimizer> optimizer;  // It ends first, and waits for the replica's work.
};

}  // namespace zrun::detail
