#pragma once

#include "hub_upload/self_test/findings.h"

namespace zrun::hub {

// Takes one file through LFS's multipart upload, and asks on the way what resuming depends on.
void check_multipart(const Destination& destination, Findings& findings, const Stop& stop);

}  // namespace zrun::hub
