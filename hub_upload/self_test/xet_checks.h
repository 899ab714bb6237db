#pragma once

#include "hub_upload/self_test/findings.h"

namespace zrun::hub {

// Asks the Xet store what resuming depends on. False if uploads cannot go by Xet.
bool check_xet_store(const Destination& destination, Findings& findings, const Stop& stop);

}  // namespace zrun::hub
