#pragma once

#include <memory>

#include "compute/device.h"

namespace zrun::cpu {

// A queue with its own thread, which runs each operation together with `threads` - 1 workers.
std::unique_ptr<Stream> make_stream(int threads, bool native_bf16);
std::unique_ptr<Event> make_event();

}  // namespace zrun::cpu
