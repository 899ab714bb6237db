#pragma once

#include "hub_upload/upload.h"

namespace zrun {

// Puts checkpoint-STEP into the repository that `options` names, in one commit that also makes it the latest.
// Throws hub::DamagedFile if its bytes are not those of its manifest. Returns the folder's address.
std::string upload_checkpoint(const hub::HubSettings& settings, hub::UploadRequest options,
                              const Path& checkpoint, const hub::Observer& observer);

}  // namespace zrun
