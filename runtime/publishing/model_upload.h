#pragma once

#include "hub_upload/upload.h"
#include "runtime/publishing/model_card.h"

namespace zrun {

// Every name that a file of weights, or their index, can have.
std::vector<std::string> weight_file_patterns();

// The model's files at the top of `folder`, and the removal of any other weights at the repository's top.
hub::UploadRequest with_model(hub::UploadRequest options, const Path& folder);

// Uploads what with_model chose, and then the card. Returns the repository's address.
std::string upload_model(const hub::HubSettings& settings, const hub::UploadRequest& options,
                         const std::optional<ModelCard>& card, const hub::Observer& observer);

}  // namespace zrun
