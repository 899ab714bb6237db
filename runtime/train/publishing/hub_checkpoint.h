#pragma once

#include "checkpoint/manifest.h"
#include "core/feedback.h"
#include "hub_upload/api/repo.h"

namespace zrun {

inline bool is_on_hub(const Path& checkpoint) { return checkpoint.string().starts_with("hf://"); }

// Whether the local checkpoint has this very manifest.
bool has_manifest(const Path& checkpoint, const hub::RemoteFile& manifest);

struct RemoteCheckpoint {
  std::string address;       // With its commit.
  proto::Manifest manifest;  // Without its files.
};

// The repository's newest checkpoint, if that is beyond `step`. Only its manifest is downloaded.
std::optional<RemoteCheckpoint> find_checkpoint_beyond(int64_t step, const std::string& repo,
                                                       const Path& output_dir, Feedback& feedback);

// The address of the checkpoint of `step` in the same repository and revision.
std::string address_of_step(const std::string& address, int64_t step);

// Downloads the checkpoint that `address` names, or its repository's newest, resumably. Returns its folder,
// `output_dir`/checkpoint-STEP, which has that name only once it is whole.
Path fetch_checkpoint(const std::string& address, const Path& output_dir, Feedback& feedback);

}  // namespace zrun
