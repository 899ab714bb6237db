#include "hub_upload/up/commit.h"

#include <ranges>

#include "hub_upload/api/retry.h"

namespace zrun::hub {
namespace {

// The Hub can apply a commit long after its reply was given up. A parent guards a branch against a second
// one, but nothing does so for a new pull request. In multiples of the silence limit.
constexpr double pull_request_patience = 2;

// A line of the kind that the Hub adds: for one file, not for a pattern.
bool is_added_by_hub(std::string_view line) {
  return line.empty() ||
         (line.ends_with(" filter=lfs diff=lfs merge=lfs -text") && line.find('*') == std::string_view::npos);
}

std::vector<FileOutcome> outcomes(std::span<const Item> items, const Listing& before,
                                  const Changes& changes) {
  const std::set<const Item*> written(changes.writes.begin(), changes.writes.end());
  std::vector<FileOutcome> files;
  for (const Item& item : items) {
    FileAction action = item.kind == Item::Kind::ignored ? FileAction::ignored : FileAction::unchanged;
    if (written.contains(&item)) {
      action = before.contains(item.source.path_in_repo) ? FileAction::updated : FileAction::added;
    }
    files.push_back({item.source.path_in_repo, item.source.stamp.size, action});
  }
  for (const std::string& path : changes.deletions) {
    files.push_back({path, before.at(path).size, FileAction::deleted});
  }
  return files;
}

}  // namespace

bool holds_attributes(const Repo& repo, const std::string& commit, const SourceFile& local,
                      const Stop& stop) {
  const std::string ours = local.read_start(local.stamp.size, stop);
  const std::string theirs = repo.read_small_file(commit, local.path_in_repo, stop);
  if (!theirs.starts_with(ours)) return false;
  auto lines = std::views::split(std::string_view(theirs).substr(ours.size()), '\n');
  return std::ranges::all_of(lines,
                             [](auto line) { return is_added_by_hub(trim({line.begin(), line.end()})); });
}

Listing Committer::look_at(const std::string& commit, const Stop& stop) const {
  return selection_.may_delete() ? repo_.list(commit, stop)
                                 : repo_.look_up(commit, selection_.paths_in_repo(), stop);
}

Changes Committer::compare(std::span<const Item> items, const std::string& commit, const Listing& listing,
                           const Stop& stop) const {
  Changes changes;
  for (const Item& item : items) {
    if (item.kind == Item::Kind::ignored) continue;
    const auto remote = listing.find(item.source.path_in_repo);
    const bool is_there =
        remote != listing.end() &&
        (item.matches(remote->second) ||
         (remote->first == attributes_name && holds_attributes(repo_, commit, item.source, stop)));
    if (!is_there) changes.writes.push_back(&item);
  }
  for (const auto& [path, remote] : listing) {
    if (selection_.deletes(path)) changes.deletions.push_back(path);
  }
  return changes;
}

// An open one with this title that has the wanted state is from an attempt that seemed to fail.
bool Committer::find_pull_request(std::span<const Item> items, UploadResult& result, const Stop& stop) const {
  const std::string action = "list the pull requests of " + repo_.id().name;
  for (int64_t page = 0, seen = 0;; ++page) {
    const std::string url =
        repo_.api_url(fmt::format("discussions?type=pull_request&status=open&p={}", page));
    const Json reply = json_of(action, repo_.link().call_with_token(action, {.url = url}, stop));
    const Json& discussions = member(reply, "discussions");
    for (const Json& discussion : discussions) {
      if (text_member(discussion, "title") != summary_of(message_)) continue;
      const int64_t number = integer_member(discussion, "num", 0);
      const HttpResponse answer = repo_.ask_for_revision(fmt::format("refs/pr/{}", number), stop);
      if (!answer.ok()) continue;
      const std::string commit = repo_.revision_in(answer).commit;
      if (!compare(items, commit, look_at(commit, stop), stop).empty()) continue;
      result.commit = commit;
      result.url = fmt::format("{}/discussions/{}", repo_.web_url(), number);
      return true;
    }
    seen += std::ssize(discussions);
    if (discussions.empty() || seen >= integer_member(reply, "count", 0)) return false;
  }
}

bool Committer::await_pull_request(std::span<const Item> items, UploadResult& result,
                                   const Stop& stop) const {
  constexpr int looks = 10;
  const double patience_s = pull_request_patience * repo_.link().settings().network.silence_limit_s;
  result.committed = true;
  for (int look = 0; look < looks; ++look) {
    if (find_pull_request(items, result, stop)) return true;
    sleep_for(patience_s / looks, stop);
  }
  return false;
}

// Not every server of the Hub may know the new commit yet.
Listing Committer::look_at_new(const std::string& commit, const Stop& stop) const {
  constexpr int most_looks = 3;
  for (int looks = 1;; ++looks) {
    try {
      return look_at(commit, stop);
    } catch (const Refusal& refusal) {
      if (looks == most_looks || refusal.status() == ExitStatus::try_again) {
        throw Error(ExitStatus::try_again,
                    fmt::format("commit {} was made, but not checked: {}", commit, refusal.what()));
      }
      sleep_for(looks, stop);
    }
  }
}

void Committer::read_back(const Changes& changes, UploadResult& result, const HttpResponse& reply,
                          const Stop& stop) const {
  const std::string action = "check the commit to " + repo_.id().name;
  const Json body = json_of(action, reply);
  result.commit = text_member(body, "commitOid");
  if (!is_commit_id(result.commit)) reject_reply(action, "names no commit");
  result.url = fmt::format("{}/commit/{}", repo_.web_url(), result.commit);
  if (const std::string url = text_member(body, "pullRequestUrl"); !url.empty()) result.url = url;

  const Listing after = look_at_new(result.commit, stop);
  const auto fail = [&](const std::string& path, std::string_view flaw) {
    throw SystemError("the Hub made commit {}, but in it {} {}; keep your files, and run this again",
                      result.commit, in_quotes(path), flaw);
  };
  for (const Item* item : changes.writes) {
    const std::string& path = item->source.path_in_repo;
    const auto remote = after.find(path);
    if (remote == after.end()) fail(path, "is missing");
    const bool same = item->matches(remote->second) && remote->second.size == item->source.stamp.size;
    if (!same && path != attributes_name) fail(path, "differs from what was sent");
  }
  for (const std::string& path : changes.deletions) {
    if (after.contains(path)) fail(path, "is not deleted");
  }
}

UploadResult Committer::commit(std::span<const Item> items, const Stop& stop) {
  Link& link = repo_.link();
  const std::string action = "commit to " + repo_.id().name;
  Retry retry(link, action, stop);
  UploadResult result;
  for (bool first = true;; first = false) {
    result.commit = repo_.revision(destination_.revision, stop).commit;
    const Listing before = look_at(result.commit, stop);
    const Changes changes = compare(items, result.commit, before, stop);
    if (first || !changes.empty()) result.files = outcomes(items, before, changes);
    result.committed = may_have_committed_;
    if (changes.empty()) {
      result.url = repo_.web_url() + (result.committed ? "/commit/" + result.commit : "");
      return result;
    }
    if (destination_.pull_request && find_pull_request(items, result, stop)) {
      if (!result.committed) result.files = outcomes(items, before, {});
      return result;
    }

    selection_.require_expected(before);
    // The waits above can be long.
    for (const Item* item : changes.writes) item->source.require_unchanged();
    const HttpRequest request{.method = "POST",
                              .url = destination_.write_url("commit"),
                              .headers = {{"content-type", "application/x-ndjson"}},
                              .body = commit_body(changes, message_, result.commit, stop),
                              .reply_patience = slow_reply_patience,
                              .idempotent = false};
    const HttpResponse reply = link.send_with_token(retry.adjusted(request), stop);
    if (reply.ok()) {
      result.committed = true;
      read_back(changes, result, reply, stop);
      return result;
    }
    const bool branch_moved = reply.status == 412;
    const bool is_unsure = reply.mishap != Mishap::none || reply.status >= 500 || reply.status == 408;
    if (!branch_moved && !is_unsure && !is_transient(reply)) throw Refusal(action, reply);
    may_have_committed_ |= is_unsure;
    retry.wait_after(reply);
    if (is_unsure && destination_.pull_request && await_pull_request(items, result, stop)) return result;
  }
}

}  // namespace zrun::hub
