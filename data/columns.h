#pragma once

#include <string_view>

#include "data/source.h"

namespace zrun {

// Whether the samples depend on a top-level column. A reader need not decode any other, and may give null
// for it.
bool uses_column(const DatasetSource& source, std::string_view column);

}  // namespace zrun
