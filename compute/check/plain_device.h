#pragma once

#include <memory>

#include "compute/device.h"

namespace zrun::check {

// The reference for every operation: simple loops on the host, in double precision, rounded once on store.
// Its streams are synchronous.
std::unique_ptr<Device> make_plain_device();

}  // namespace zrun::check
