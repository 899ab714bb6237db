#pragma once

#include "hub_upload/self_test/checks.h"

namespace zrun::hub {

// Checks a Hub's behaviour in a new private repository, which it removes afterwards, even if it is stopped.
// It refuses a repository that already exists.
std::vector<Finding> self_test(const HubSettings& settings, const RepoId& repo_id, const Observer& observer);

}  // namespace zrun::hub
