#pragma once

#include "hub_upload/api/repo.h"

namespace zrun::hub {

// What a repository holds at one commit.
struct Snapshot {
  std::string commit;
  Listing files;
  // Of the files that were asked for, unless they are missing or too large to be a text.
  std::map<std::string, std::string> texts;

  std::string text(std::string_view path) const {
    const auto found = texts.find(std::string(path));
    return found == texts.end() ? "" : found->second;
  }
};

Snapshot take_snapshot(const HubSettings& settings, const RepoId& repo_id, const std::string& revision,
                       const std::vector<std::string_view>& text_paths, const Observer& observer);

}  // namespace zrun::hub
