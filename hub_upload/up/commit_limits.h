#pragma once

#include <deque>

#include "hub_upload/up/commit_body.h"
#include "hub_upload/up/selection.h"

// The Hub's limits on folders and commits, and how an upload is split to fit them.
namespace zrun::hub {

// The Hub times a commit out after 60 seconds, so the official client stays within these limits too.
constexpr int64_t usual_files_per_commit = 1000;
constexpr int64_t usual_bytes_per_commit = 256 * mebi;

// Refuses an upload early if the Hub would reject its commit after everything has been sent.
void require_within_limits(std::span<const Item> items, const std::vector<std::string>& remote_paths,
                           const Selection& selection, bool is_indivisible);

// Splits the changes into the smallest sets that may be committed separately, in an order that is safe to
// interrupt. A checkpoint, which is a folder with a manifest, is one set. Deletions come last unless they
// make room.
std::deque<Changes> divide(const Changes& changes, std::span<const Item> items, const Listing& before);

// Takes sets from the front while they fit into one commit, and always at least one.
Changes take_part(std::deque<Changes>& sets, int64_t max_files);

}  // namespace zrun::hub
