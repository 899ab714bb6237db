#pragma once

#include "core/feedback.h"

namespace zrun {

// Under mpirun, standard error is a pipe. It still counts as a terminal if mpirun itself writes to one.
Console standard_error_console();

// Writes to standard output, or throws.
void print_result(std::string_view text);

// Call this first in main. If a standard descriptor is closed, the next file or socket would get its number,
// and with it the program's output.
void reserve_standard_descriptors();

}  // namespace zrun
