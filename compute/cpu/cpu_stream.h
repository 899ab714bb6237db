#pragma once

#include <memory>

#include "compute/device.h"

namespace zrun::cpu {

// A queue served by a thread of its own, which `threads` - 1 others help with each operation.
std::unique_ptr<Stream> make_stream(int threads, bool native_bf16);
std::unique_ptr<Event> make_event();

}  // namespace zrun::cpu
