#include "hub_upload/api/names.h"

#include "core/error.h"
#include "core/text.h"

namespace zrun::hub {
namespace {

bool is_word_character(char character) {
  return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z') ||
         (character >= '0' && character <= '9') || character == '_';
}

bool is_name_part(std::string_view part) {
  constexpr size_t longest = 96;
  const auto allowed = [](char character) {
    return is_word_character(character) || character == '-' || character == '.';
  };
  return !part.empty() && part.size() <= longest && is_word_character(part.front()) &&
         is_word_character(part.back()) && std::ranges::all_of(part, allowed);
}

}  // namespace

std::vector<std::string_view> path_parts(std::string_view path) {
  std::vector<std::string_view> parts;
  for (size_t slash = path.find('/'); slash != std::string_view::npos; slash = path.find('/')) {
    parts.push_back(path.substr(0, slash));
    path.remove_prefix(slash + 1);
  }
  parts.push_back(path);
  return parts;
}

bool is_repo_name(std::string_view text) {
  const std::vector<std::string_view> parts = path_parts(text);
  return parts.size() == 2 && std::ranges::all_of(parts, is_name_part) && !text.ends_with(".git") &&
         text.find("--") == std::string_view::npos && text.find("..") == std::string_view::npos;
}

void require_valid(const RepoId& repo, std::string_view revision) {
  if (!is_repo_name(repo.name)) {
    throw InputError(
        "{} is not a repository's name; write ORG/REPO, each part of at most 96 letters, digits and single "
        "'-', '_' or '.' inside",
        in_quotes(repo.name));
  }
  if (repo.type != "model" && repo.type != "dataset" && repo.type != "space") {
    throw InputError("the type of a repository is model, dataset or space, not {}", in_quotes(repo.type));
  }
  const auto is_odd = [](std::string_view part) { return part.empty() || part.starts_with('.'); };
  if (std::ranges::any_of(path_parts(revision), is_odd) || printable_line(revision) != revision) {
    throw InputError("{} cannot be the name of a branch, tag or commit", in_quotes(revision));
  }
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_git_id(std::string_view text) { return is_hex(text, 40) || is_hex(text, 64); }

}  // namespace zrun::hub
