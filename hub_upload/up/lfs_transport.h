#pragma once

#include "hub_upload/up/lfs_batch.h"

namespace zrun::hub {

// Sends a file through Git LFS, in parts where the server offers that. Its SHA-256 must be in the journal.
// `offer` is from a batch call that it shared with other files, and serves the first attempt.
void send_by_lfs(const Destination& destination, FileJob& job, std::optional<LfsOffer> offer,
                 const Stop& stop);

}  // namespace zrun::hub
