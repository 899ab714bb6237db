#include "hub_upload/storage.h"

#include "core/text.h"

namespace zrun::hub {
namespace {

bool is_named(const Json& account, std::string_view owner) {
  return to_lower_ascii(text_member(account, "name")) == to_lower_ascii(owner);
}

bool has_free_plan(const Json& user, std::string_view owner) {
  if (is_named(user, owner)) return member(user, "isPro") == false;
  return std::ranges::any_of(member(user, "orgs"), [&](const Json& organization) {
    return is_named(organization, owner) && member(organization, "isEnterprise") != true &&
           text_member(organization, "plan").empty();
  });
}

Storage find_storage(const Repo& repo, bool is_private, Json user, const Stop& stop) {
  HubSession& session = repo.session();
  const std::string action = "ask for the storage of " + repo.id().name;
  const std::string api = session.settings().endpoint + "/api";
  const auto ask = [&](const std::string& url) {
    const HttpResponse response = session.call_with_token(action, {.url = url}, stop);
    return response.ok() ? json_or_null(response.body) : Json();
  };
  const std::string_view owner = path_parts(repo.id().name).front();
  if (user.is_null()) user = ask(api + "/whoami-v2");
  const Json own =
      ask(fmt::format("{}/{}s/{}?expand=usedStorage&expand=private", api, repo.id().type, repo.id().name));
  if (member(own, "private").is_boolean()) is_private = own["private"];
  int64_t all_bytes = 0;
  try {
    const std::string account = is_named(user, owner) ? api : fmt::format("{}/organizations/{}", api, owner);
    repo.for_each_entry(action, account + "/settings/repositories", stop, [&](const Json& other) {
      if ((text_member(other, "visibility") == "public") == is_private) return;
      all_bytes += std::clamp<int64_t>(integer_member(other, "storage", 0), 0, gibi * mebi);
    });
  } catch (const RequestError& error) {
    if (error.status() == ExitStatus::try_again) throw;
  }
  return {std::max(all_bytes, integer_member(own, "usedStorage", 0)),
          is_private && has_free_plan(user, owner) ? std::optional(free_private_bytes) : std::nullopt, user};
}

std::set<std::string> commits_of_all_refs(const Repo& repo, const Stop& stop) {
  const std::string action = "list the branches of " + repo.id().name;
  const Json refs = json_of(
      action, repo.session().call_with_token(action, {.url = repo.api_url("refs?include_prs=1")}, stop));
  if (member(refs, "branches").empty()) throw_bad_reply(action, "names none");
  std::set<std::string> commits;
  for (const char* kind : {"branches", "converts", "tags", "pullRequests"}) {
    for (const Json& ref : member(refs, kind)) commits.insert(text_member(ref, "targetCommit"));
  }
  return commits;
}

FreedStorage free_unused(const Repo& repo, const std::set<std::string>& digests, const Stop& stop) {
  constexpr int64_t files_per_call = 1000;
  const std::string action = "free storage in " + repo.id().name;
  std::map<std::string, int64_t> unused;
  repo.for_each_entry(action, repo.api_url("lfs-files"), stop, [&](const Json& file) {
    const std::string digest = text_member(file, "fileOid");
    if (digests.contains(digest)) {
      unused[digest] = std::clamp<int64_t>(integer_member(file, "size", 0), 0, gibi * kibi);
    }
  });
  FreedStorage freed;
  if (unused.empty()) return freed;
  for (const std::string& commit : commits_of_all_refs(repo, stop)) {
    for (const auto& [path, file] : repo.list(commit, stop)) {
      if (unused.erase(file.sha256) > 0) freed.spared.insert(file.sha256);
    }
  }
  auto next = unused.begin();
  for_each_chunk({0, std::ssize(unused)}, files_per_call, [&](Range batch) {
    Json named = Json::array();
    for (; std::ssize(named) < batch.size(); ++next) {
      named.push_back(next->first);
      freed.bytes += next->second;
    }
    // Rewriting the history would change the id of every commit, which users may have pinned.
    const Json body{{"deletions", {{"sha", named}, {"rewriteHistory", false}}}};
    require_ok(action, repo.session().call_with_token(
                           action, json_request(repo.api_url("lfs-files/batch"), body), stop));
  });
  return freed;
}

}  // namespace

Storage ask_for_storage(const HubSettings& settings, const RepoId& repo_id, bool would_be_private,
                        const Observer& observer, const Json& user) {
  require_valid(repo_id, "main");
  return with_repo(settings, repo_id, observer, [&](const Repo& repo, const Stop& stop) {
    return find_storage(repo, would_be_private, user, stop);
  });
}

FreedStorage free_large_files(const HubSettings& settings, const RepoId& repo_id,
                              const std::set<std::string>& digests, const Observer& observer) {
  require_valid(repo_id, "main");
  return with_repo(settings, repo_id, observer,
                   [&](const Repo& repo, const Stop& stop) { return free_unused(repo, digests, stop); });
}

}  // namespace zrun::hub
