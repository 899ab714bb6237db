#include "hub_upload/up/commit.h"

#include <ranges>

namespace zrun::hub {
namespace {

// The Hub can apply a commit long after its request has timed out. The parent commit protects a branch from a
// duplicate, but nothing protects a new pull request. So wait for this multiple of the idle timeout.
constexpr double pull_request_timeout_factor = 2;

// A line of the kind that the Hub adds: for one file, not for a pattern.
bool is_added_by_hub(std::string_view line) {
  return line.empty() ||
         (line.ends_with(" filter=lfs diff=lfs merge=lfs -text") && line.find('*') == std::string_view::npos);
}

bool has_unknown_outcome(const HttpResponse& reply) {
  return reply.network_error != NetworkError::none || reply.status >= 500 || reply.status == 408;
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

std::vector<std::string> deletions_in(const Listing& listing, const Selection& selection) {
  std::vector<std::string> paths;
  for (const auto& [path, remote] : listing) {
    if (selection.deletes(path)) paths.push_back(path);
  }
  return paths;
}

// Whether the repository's .gitattributes is `local` and the lines that the Hub adds for large files.
bool holds_attributes(const Repo& repo, const std::string& commit, const SourceFile& local,
                      const Stop& stop) {
  const std::string ours = local.read_start(local.stamp.size, stop);
  const std::string theirs = repo.read_small_file(commit, local.path_in_repo, stop);
  if (!theirs.starts_with(ours)) return false;
  auto lines = std::views::split(std::string_view(theirs).substr(ours.size()), '\n');
  return std::ranges::all_of(lines,
                             [](auto line) { return is_added_by_hub(trim({line.begin(), line.end()})); });
}

}  // namespace

Listing Committer::list_relevant_files(const std::string& commit) const {
  return selection_.may_delete() ? repo_.list(commit, stop_)
                                 : repo_.look_up(commit, selection_.paths_in_repo(), stop_);
}

Changes Committer::compare(const std::string& commit, const Listing& listing) const {
  Changes changes{.deletions = deletions_in(listing, selection_)};
  for (const Item& item : items_) {
    if (item.kind == Item::Kind::ignored) continue;
    const auto remote = listing.find(item.source.path_in_repo);
    const bool is_there =
        remote != listing.end() &&
        (item.matches(remote->second) ||
         (remote->first == attributes_name && holds_attributes(repo_, commit, item.source, stop_)));
    if (!is_there) changes.writes.push_back(&item);
  }
  return changes;
}

// Whether `commit` differs from the branch only in what this upload changes.
bool Committer::is_start_of_upload(const std::string& commit) const {
  Listing theirs = repo_.list(commit, stop_);
  Listing base = repo_.list(destination_.revision, stop_);
  const auto forget = [&](const std::string& path) {
    theirs.erase(path);
    base.erase(path);
  };
  for (const Item& item : items_) {
    const auto found = theirs.find(item.source.path_in_repo);
    if (found != theirs.end() && item.matches(found->second)) forget(item.source.path_in_repo);
  }
  forget(std::string(attributes_name));
  std::erase_if(
      base, [&](const auto& file) { return !theirs.contains(file.first) && selection_.deletes(file.first); });
  return std::ranges::equal(theirs, base, [](const auto& one, const auto& other) {
    return one.first == other.first && one.second.blob_id == other.second.blob_id;
  });
}

void Committer::continue_in_pull_request(int64_t number) {
  destination_.pull_request = false;
  destination_.revision = fmt::format("refs/pr/{}", number);
  pull_request_url_ = fmt::format("{}/discussions/{}", repo_.web_url(), number);
}

// Looks for an open pull request with this title that holds the wanted state, or its first parts. Such a pull
// request comes from an attempt that only seemed to fail, and becomes the destination.
bool Committer::find_pull_request() {
  const std::string action = "list the pull requests of " + repo_.id().name;
  for (int64_t page = 0, seen = 0;; ++page) {
    const std::string url =
        repo_.api_url(fmt::format("discussions?type=pull_request&status=open&p={}", page));
    const Json reply = json_of(action, repo_.session().call_with_token(action, {.url = url}, stop_));
    const Json& discussions = member(reply, "discussions");
    for (const Json& discussion : discussions) {
      const std::string title = text_member(discussion, "title");
      const bool has_parts = title == summary_of(message_of_part(1));
      if (!has_parts && title != summary_of(message_)) continue;
      const int64_t number = integer_member(discussion, "num", 0);
      const HttpResponse answer = repo_.request_revision(fmt::format("refs/pr/{}", number), stop_);
      if (!answer.ok()) continue;
      const std::string commit = repo_.revision_in(answer).commit;
      const bool is_whole = compare(commit, list_relevant_files(commit)).empty();
      if (!is_whole && !(has_parts && is_start_of_upload(commit))) continue;
      if (is_whole && !may_have_committed_) result_.files = outcomes(items_, {}, {});
      continue_in_pull_request(number);
      return true;
    }
    seen += std::ssize(discussions);
    if (discussions.empty() || seen >= integer_member(reply, "count", 0)) return false;
  }
}

void Committer::await_pull_request() {
  constexpr int attempts = 10;
  const double timeout_s = pull_request_timeout_factor * repo_.session().settings().network.idle_timeout_s;
  for (int attempt = 0; attempt < attempts && !find_pull_request(); ++attempt) {
    sleep_for(timeout_s / attempts, stop_);
  }
}

// Not every server of the Hub may know the new commit yet.
Listing Committer::list_changed_files(const std::string& commit, const Changes& changes) const {
  constexpr int max_attempts = 3;
  for (int attempts = 1;; ++attempts) {
    try {
      return repo_.look_up(commit, changes.paths(), stop_);
    } catch (const RequestError& error) {
      if (attempts == max_attempts || error.status() == ExitStatus::try_again) {
        throw Error(ExitStatus::try_again,
                    fmt::format("commit {} was made, but not checked: {}", commit, error.what()));
      }
      sleep_for(attempts, stop_);
    }
  }
}

void Committer::read_back(const Changes& changes, const HttpResponse& reply) {
  const std::string action = "check the commit to " + repo_.id().name;
  const Json body = json_of(action, reply);
  result_.commit = text_member(body, "commitOid");
  if (!is_git_id(result_.commit)) throw_bad_reply(action, "names no commit");
  result_.url = fmt::format("{}/commit/{}", repo_.web_url(), result_.commit);
  if (const std::string url = text_member(body, "pullRequestUrl"); !url.empty()) result_.url = url;

  const Listing after = list_changed_files(result_.commit, changes);
  const auto fail = [&](const std::string& path, std::string_view problem) {
    throw SystemError("the Hub made commit {}, but in it {} {}; keep your files, and run this again",
                      result_.commit, in_quotes(path), problem);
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

std::string Committer::head_commit() const {
  Revision head = repo_.revision(destination_.revision, stop_);
  if (options_.insists_on_private && !head.is_private) {
    throw NotPrivate(
        "{} was to be private, but has become public, so nothing more was committed; see {}/settings",
        repo_.id().name, repo_.web_url());
  }
  return std::move(head.commit);
}

std::string Committer::message_of_part(int number) const {
  return fmt::format("{} (part {}){}", summary_of(message_), number,
                     message_.substr(std::min(message_.find('\n'), message_.size())));
}

// Throws unless another attempt could succeed.
void Committer::handle_failed_commit(const HttpResponse& reply, const Changes& part, bool is_divisible,
                                     Retry& retry) {
  may_have_committed_ |= has_unknown_outcome(reply);
  if (is_divisible && (reply.status == 504 || reply.status == 413)) {
    max_files_ = part.size() / 2;
    repo_.session().tracker().notify(
        note("a commit of {} was too large for the Hub, so it is split into several commits",
             format_count(part.size(), "file")));
    return retry.pause_after(reply);
  }
  const bool branch_moved = reply.status == 412;
  if (!branch_moved && !has_unknown_outcome(reply) && !is_transient(reply)) {
    throw RequestError("commit to " + repo_.id().name, reply);
  }
  retry.wait_after(reply);
}

// Returns false if the repository must be listed again.
bool Committer::commit_parts(const Changes& changes, const Listing& before, Retry& retry) {
  HubSession& session = repo_.session();
  std::deque<Changes> sets =
      options_.needs_every_file ? std::deque{changes} : divide(changes, items_, before);
  for (;;) {
    const size_t sets_before = sets.size();
    const Changes part = take_part(sets, max_files_);
    is_in_parts_ |= !sets.empty();
    selection_.require_expected(before);
    // The waits before this can be long.
    for (const Item* item : part.writes) item->source.require_unchanged();
    const std::string message = is_in_parts_ ? message_of_part(parts_made_ + 1) : message_;
    const HttpRequest request{.method = "POST",
                              .url = destination_.write_url("commit"),
                              .headers = {{"content-type", "application/x-ndjson"}},
                              .body = commit_body(part, message, result_.commit, stop_),
                              .reply_timeout_factor = slow_reply_timeout_factor,
                              .idempotent = false};
    const HttpResponse reply = session.send_with_token(retry.adjusted(request), stop_);
    if (!reply.ok()) {
      handle_failed_commit(reply, part, sets_before - sets.size() > 1, retry);
      if (has_unknown_outcome(reply) && destination_.pull_request) await_pull_request();
      return false;
    }
    may_have_committed_ = true;
    ++parts_made_;
    session.note_progress();
    read_back(part, reply);
    if (sets.empty()) return true;
    session.tracker().notify(
        fmt::format("committed part {}, of {}", parts_made_, format_count(part.size(), "file")));
    if (destination_.pull_request) {
      const std::optional<int64_t> number = parse_count(result_.url.substr(result_.url.rfind('/') + 1));
      if (!number) throw_bad_reply("commit to " + repo_.id().name, "names no pull request");
      continue_in_pull_request(*number);
    }
    if (options_.insists_on_private && head_commit() != result_.commit) return false;
  }
}

UploadResult Committer::commit() {
  Retry retry(repo_.session(), "commit to " + repo_.id().name, stop_);
  result_ = {};
  bool is_done = false;
  for (bool first = true; !is_done; first = false) {
    result_.commit = head_commit();
    const Listing before = list_relevant_files(result_.commit);
    const Changes changes = compare(result_.commit, before);
    // Files that our earlier parts have committed must not count as unchanged.
    if (first || (!changes.empty() && !is_in_parts_)) result_.files = outcomes(items_, before, changes);
    if (changes.empty()) {
      result_.url = repo_.web_url() + (may_have_committed_ ? "/commit/" + result_.commit : "");
      break;
    }
    if (destination_.pull_request && find_pull_request()) continue;
    is_done = commit_parts(changes, before, retry);
  }
  result_.committed = may_have_committed_;
  if (!pull_request_url_.empty()) result_.url = pull_request_url_;
  return result_;
}

std::vector<FileOutcome> preview_changes(const Destination& destination,
                                         const std::optional<std::string>& commit, const Selection& selection,
                                         std::span<const Item> items, const Stop& stop) {
  const Repo& repo = destination.repo;
  const Listing listing = commit ? repo.list(*commit, stop) : Listing();
  Changes changes{.deletions = deletions_in(listing, selection)};
  for (const Item& item : items) {
    const SourceFile& file = item.source;
    ProgressTracker::Entry progress(repo.session().tracker(), file.path_in_repo, file.stamp.size);
    const auto remote = listing.find(file.path_in_repo);
    const auto is_there = [&] {
      return commit && remote != listing.end() &&
             (has_content(*file.open(stop), remote->second, progress, stop) ||
              (remote->first == attributes_name && holds_attributes(repo, *commit, file, stop)));
    };
    if (item.kind != Item::Kind::ignored && !is_there()) changes.writes.push_back(&item);
    progress.finish();
  }
  return outcomes(items, listing, changes);
}

}  // namespace zrun::hub
