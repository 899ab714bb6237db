#pragma once

#include <deque>

#include "hub_upload/up/commit_body.h"
#include "hub_upload/up/selection.h"

// What the Hub takes in a folder and in a commit, and how an upload is divided to fit.
namespace zrun::hub {

// The Hub ends a commit after 60 seconds. The official client stays within these for that reason.
constexpr int64_t usual_files_per_commit = 1000;
constexpr int64_t usual_bytes_per_commit = 256 * mebi;

// Refuses an upload whose commit the Hub would refuse after everything has been sent.
void require_within_limits(std::span<const Item> items, const std::vector<std::string>& remote_paths,
                           const Selection& selection, bool is_indivisible);

// The smallest sets of changes that may be committed apart, in an order that is safe to stop at any point. A
// checkpoint, which is a folder with a manifest, is one set. Deletions come last unless they make room.
std::deque<Changes> divide(const Changes& changes, std::span<const Item> items, const Listing& before);

// Takes sets from the front while they fit into one commit, and always at least one.
Changes take_part(std::deque<Changes>& sets, int64_t most_files);

}  // namespace zrun::hub
