#pragma once

#include "hub_upload/up/preupload.h"
#include "hub_upload/up/xet_transport.h"

namespace zrun::hub {

// Sends files that are much smaller than a xorb end to end in xorbs that they share, with one shard for all.
// The same files give the same xorbs, so a rerun finds them in `journal` or in the store.
//
// Returns each file's raw SHA-256. That is empty for a file that has changed or could not be read, and for
// all if the store refuses the shard.
std::vector<std::string> send_in_shared_xorbs(XetTransport& transport, std::span<Item* const> items,
                                              Journal& journal, std::atomic<int64_t>& kept_bytes,
                                              const Stop& stop);

}  // namespace zrun::hub
