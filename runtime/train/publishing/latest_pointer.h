#pragma once

#include "hub_upload/snapshot.h"

// Steps cannot tell which checkpoint of a repository is the newest, because an earlier run may have got
// further. So each checkpoint's commit also writes a file that names it and the others that were there.
namespace zrun {

constexpr std::string_view latest_pointer_name = "zrun-latest.json";

// For the commit that adds `folder` to a repository with these files.
std::string write_latest_pointer(const std::string& folder, const hub::Listing& files);

// The manifests of the checkpoints, by folder: "checkpoint-STEP", or empty for the top.
std::map<std::string, hub::RemoteFile> list_checkpoints(const hub::Listing& files);

// The rest need a snapshot with the pointer's text.

// The highest step among the checkpoint that the pointer names and those that came after it, or 0.
int64_t reached_step(const hub::Snapshot& snapshot);

// The folder of the checkpoint that arrived last. Throws an InputError rather than guess. `step_at_top` is
// only called if it is needed.
std::string choose_latest(const hub::Snapshot& snapshot, const std::string& repo,
                          const std::function<int64_t()>& step_at_top);

}  // namespace zrun
