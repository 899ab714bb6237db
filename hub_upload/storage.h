#pragma once

#include <set>

#include "hub_upload/api/repo.h"

// What an account's large files take on the Hub, and how to give some of that back.
namespace zrun::hub {

constexpr int64_t free_private_bytes = 100'000'000'000;

struct Storage {
  // By the repositories of the same owner and visibility, or by this one alone if the token may not list
  // them.
  int64_t used_bytes = 0;
  // Only that of a free account's private repositories is known.
  std::optional<int64_t> limit_bytes;
  Json user;  // What the Hub says of the token's account.
};

// `would_be_private` is for a repository that does not exist yet. The Hub seldom allows asking about the
// account, so pass `user` on from an earlier answer.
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
