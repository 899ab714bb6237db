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

// Gives `write` each sample that the run would use, validation rows included, in file order.
void preview(const Config& config, PreviewFormat format, const Console& console,
             const std::function<void(std::string_view)>& write);

}  // namespace zrun
