#pragma once

#include <functional>
#include <string_view>

#include "core/feedback.h"
#include "runtime/config/config.h"

namespace zrun {

enum class PreviewFormat {
  json_lines,  // input_ids and labels
  text,        // decoded, with the trained tokens in brackets
  coloured_text,
};

// `zrun preview`. Passes the first `limit` samples to `write`, in file order and including validation
// samples.
void preview(const Config& config, PreviewFormat format, std::optional<int64_t> limit, const Console& console,
             const std::function<void(std::string_view)>& write);

}  // namespace zrun
