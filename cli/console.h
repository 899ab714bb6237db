#pragma once

#include "core/feedback.h"

namespace zrun {

// Standard error. Under mpirun that is a pipe, so it counts as a terminal if mpirun's own is one.
Console standard_error_console();

// Writes to standard output, or throws.
void print_result(std::string_view text);

// Call it first. A closed standard descriptor's number would go to the next file or socket that is opened,
// which would then get what the program prints.
void reserve_standard_descriptors();

}  // namespace zrun
