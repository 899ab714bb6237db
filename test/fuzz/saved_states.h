#pragma once

#include "checkpoint/saved_state.h"
#include "test/fuzz/harness.h"

namespace zrun::fuzz {

// Reads the first and the last `most_elements` of every field of every tensor, up to the first refusal.
inline void read_tensors(SavedState& state, int64_t most_elements) {
  for (const proto::TensorRecord& tensor : state.manifest().tensors()) {
    const int64_t elements = info_of(tensor).elements();
    std::vector<float> values(std::min(elements, most_elements));
    for (const StateField field : {proto::TensorPart::WEIGHTS, proto::TensorPart::MASTER,
                                   proto::TensorPart::EXP_AVG, proto::TensorPart::EXP_AVG_SQ}) {
      state.read(tensor.name(), field, 0, values);
      if (elements > most_elements) state.read(tensor.name(), field, elements - most_elements, values);
    }
  }
}

inline void check_counters(const proto::Manifest& manifest) {
  const proto::Progress& progress = manifest.progress();
  for (const int64_t count :
       {progress.step(), progress.updates(), progress.tokens_total(), progress.tokens_trainable(),
        progress.unlogged_steps(), manifest.run().global_batch_size()}) {
    expect(count >= 0 && count < INT64_MAX / 2, "counters that a run can resume from");
  }
  expect(progress.step() * manifest.run().global_batch_size() >= 0, "a count of the samples so far");
}

}  // namespace zrun::fuzz
