#pragma once

#include "core/progress_display.h"

namespace zrun {

// Standard error. Under mpirun that is a pipe, so it counts as a terminal if mpirun's own is one.
Console standard_error_console();

// Writes to standard output, or throws.
void print_result(std::string_view text);

}  // namespace zrun
