#pragma once

#include "comm/communicator.h"
#include "core/feedback.h"
#include "core/text.h"
#include "runtime/config/config.h"

namespace zrun {

// `zrun probe`: real updates at each micro-batch size, or without `sizes` at doubling ones. It writes its two
// reports into output_dir, and touches nothing else there. Collective; rank 0's `print` gets the results.
void probe(const Config& config, std::vector<int64_t> sizes, Communicator& communicator,
           const Console& console, const PrintLine& print);

}  // namespace zrun
