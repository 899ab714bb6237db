#include "model/micro_batch.h"

#include "core/error.h"

namespace zrun {

void MicroBatch::add_sample(std::span<const int32_t> sample_tokens, std::span<const int32_t> labels) {
  expect(sample_tokens.size() == labels.size(), "a label for each token");
  for (size_t position = 0; position < labels.size(); ++position) {
    if (position + 1 < labels.size() && labels[position + 1] >= 0) {
      target_rows.push_back(static_cast<int32_t>(tokens.size()));
      targets.push_back(labels[position + 1]);
    }
    tokens.push_back(sample_tokens[position]);
    positions.push_back(static_cast<int32_t>(position));
  }
  sample_starts.push_back(static_cast<int32_t>(tokens.size()));
}

}  // namespace zrun
