#pragma once

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// Sends a file through Git LFS, in parts where the server offers that. Its SHA-256 must be in the journal.
void send_by_lfs(const Destination& destination, FileJob& job, const Stop& stop);

}  // namespace zrun::hub
