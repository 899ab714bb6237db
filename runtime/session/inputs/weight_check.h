#pragma once

#include "checkpoint/weight_files.h"
#include "comm/job_control.h"
#include "core/feedback.h"

namespace zrun {

struct WeightCheck {
  std::string digest;             // The model_digest().
  std::string non_finite_tensor;  // The first, if there is one.
};

// Collective. Hashes every weight of every rank's copy of a model, and throws a SharedError unless all copies
// are the same. Ranks that read the same files share the work. `key` names the model in messages.
WeightCheck check_weights(const WeightFiles& weights, std::string_view key, JobControl& job,
                          Feedback& feedback);

}  // namespace zrun
