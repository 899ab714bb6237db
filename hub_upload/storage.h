#pragma once

#include <set>

#include "hub_upload/api/repo.h"

// Measures and frees the storage that an account's large files use on the Hub.
namespace zrun::hub {

constexpr int64_t free_private_bytes = 100'000'000'000;

struct Storage {
  // The total of the owner's repositories of the same visibility, or of this repository alone if the token
  // may not list them.
  int64_t used_bytes = 0;
  // The limit is known only for a free account's private repositories.
  std::optional<int64_t> limit_bytes;
  Json user;  // The Hub's description of the token's account.
};

// `would_be_private` applies to a repository that does not exist yet. The Hub strictly limits the rate of
// account queries, so pass the `user` of an earlier result.
Storage ask_for_storage(const HubSettings& settings, const RepoId& repo_id, bool would_be_private,
                        const Observer& observer, const Json& user = {});

struct FreedStorage {
  int64_t bytes = 0;
  std::set<std::string> spared;
};

// Deletes the large files with these SHA-256s for good, except those that a branch, a tag or a pull request
// still holds.
FreedStorage free_large_files(const HubSettings& settings, const RepoId& repo_id,
                              const std::set<std::string>& digests, const Observer& observer);

}  // namespace zrun::hub
