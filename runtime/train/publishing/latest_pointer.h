#pragma once

#include "hub_upload/pull.h"

// Step numbers do not show which checkpoint in a repository is the newest, because an earlier run may have
// trained for longer. So each checkpoint's commit also writes a pointer file, which names that checkpoint and
// lists the ones that were already there.
namespace zrun {

constexpr std::string_view latest_pointer_name = "zrun-latest.json";

// Returns the pointer's text for the commit that adds `folder` to a repository with these files.
std::string write_latest_pointer(const std::string& folder, const hub::Listing& files);

// The manifests of the checkpoints, by folder: "checkpoint-STEP", or empty for the top.
std::map<std::string, hub::RemoteFile> list_checkpoints(const hub::Listing& files);

// The functions below need a snapshot that includes the pointer's text.

// The highest step among the checkpoint that the pointer names and those that came after it, or 0.
int64_t reached_step(const hub::Snapshot& snapshot);

// Returns the folder of the most recently uploaded checkpoint, or throws an InputError if that is ambiguous.
// `step_at_top` returns the step of a checkpoint at the top level, and is only called if there is one.
std::string choose_latest(const hub::Snapshot& snapshot, const std::string& repo,
                          const std::function<int64_t()>& step_at_top);

}  // namespace zrun
