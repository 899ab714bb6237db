#pragma once

#include "hub_upload/up/file_job.h"
#include "hub_upload/upload.h"

namespace zrun::hub {

// Creates the repository and the branch if they are missing, and checks that the token may write, so that
// nothing is refused after hours that could have been refused at once. Returns the revision that the upload
// starts from. A dry run creates nothing, and gets nothing if there is no repository.
std::optional<Revision> open_for_writing(const Destination& destination, const UploadRequest& options,
                                         int64_t total_bytes, const Stop& stop);

// False if a repository of that name exists.
bool create_repo(const Repo& repo, bool is_public, const Stop& stop);

}  // namespace zrun::hub
