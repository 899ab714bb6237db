#pragma once

#include <optional>
#include <set>
#include <string>

#include "hub_upload/api/repo.h"

namespace zrun::hub {

// The official client keeps a commit's listing in trees/COMMIT.json of its cache. Without the Hub, nothing
// else tells a whole copy from a part of one.

// Nothing if the file is missing, damaged or of another version.
std::optional<std::set<std::string>> paths_in_cached_tree(const Path& file);

std::string cached_tree_text(const Listing& listing);

}  // namespace zrun::hub
