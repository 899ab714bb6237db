#pragma once

#include "hub_upload/self_test/findings.h"

namespace zrun::hub {

// Tries what only a real Hub can settle, in a new private repository, which it removes afterwards, also when
// it is stopped. It refuses a repository that exists.
std::vector<Finding> self_test(const HubSettings& settings, const RepoId& repo_id, const Observer& observer);

}  // namespace zrun::hub
