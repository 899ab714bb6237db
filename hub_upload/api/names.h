#pragma once

#include <string>
#include <string_view>
#include <vector>

// The names of repositories and of the files in them.
namespace zrun::hub {

struct RepoId {
  std::string name;            // ORG/REPO
  std::string type = "model";  // Or "dataset" or "space".
};

// The Hub appends its own lines to this file.
constexpr std::string_view attributes_name = ".gitattributes";

bool is_repo_name(std::string_view text);

// Throws unless `repo` and `revision` could name something on the Hub.
void require_valid(const RepoId& repo, std::string_view revision);

// A repository names all of its commits and blobs by SHA-1, or all by SHA-256.
bool is_git_id(std::string_view text);
bool is_hex(std::string_view text, size_t digits);

// Splits a path at its slashes, and keeps empty parts.
std::vector<std::string_view> path_parts(std::string_view path);

}  // namespace zrun::hub
