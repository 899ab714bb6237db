#include "hub_upload/upload.h"

#include <fmt/ranges.h>

#include "core/file_lock.h"
#include "core/hash.h"
#include "hub_upload/api/hub_session.h"
#include "hub_upload/up/commit.h"
#include "hub_upload/up/large_files.h"
#include "hub_upload/up/preupload.h"
#include "hub_upload/up/source_file.h"

namespace zrun::hub {
namespace {

constexpr size_t files_at_once = 8;
// How many times the upload restarts for changed files before it fails.
constexpr int max_rounds = 4;
// Files must stay unchanged this long before the commit, in case a writer is only pausing.
constexpr double quiet_before_commit_s = 0.5;
constexpr double quiet_after_change_s = 1;
constexpr double max_wait_for_quiet_s = 3;

// Two identical uploads at once would only wait for each other, file by file.
std::optional<FileLock> claim(const HubSettings& settings, const UploadRequest& options) {
  std::error_code unreachable;
  const std::string command = fmt::format("{:?} {:?} {:?} {:?} {:?} {:?} {} {}", settings.endpoint,
                                          options.repo_type, options.repo_name, options.revision,
                                          std::filesystem::canonical(options.source, unreachable).string(),
                                          options.path_in_repo, options.include, options.exclude);
  try {
    make_private_folder(settings.journal_folder);
    prune_journals(settings.journal_folder);
    std::optional<FileLock> lock =
        FileLock::try_for(settings.journal_folder / (to_hex(sha256(command)) + ".lock"), 0600);
    if (lock) return lock;
  } catch (const SystemError&) {
    return std::nullopt;  // The journals will warn about this disk.
  }
  throw Error(ExitStatus::try_again,
              fmt::format("another zupload is already sending {} to {}; wait for it, or end it",
                          options.source.string(), options.repo_name));
}

class Uploader {
 public:
  Uploader(HubSession& session, const UploadRequest& options, const Selection& selection, Stop stop)
      : tracker_(session.tracker()),
        options_(options),
        selection_(selection),
        stop_(std::move(stop)),
        destination_{Repo(session, options.repo()), options.revision, options.create_pull_request},
        large_files_(destination_, options.transport),
        committer_(destination_, selection, options, items_, stop_) {
    for (const SourceFile& file : selection.files()) items_.push_back({file});
  }

  UploadResult run() {
    warn_of_expiring_login(destination_.repo.session(), login_renewal_margin_s);
    const std::optional<Revision> head =
        open_for_writing(destination_, options_, selection_.total_bytes(), stop_);
    start_ = head.value_or(Revision());
    if (options_.dry_run) return dry_run(head ? std::optional(head->commit) : std::nullopt);
    for (int round = 1;; ++round) {
      try {
        return attempt();
      } catch (const FileChanged& change) {
        if (round == max_rounds) {
          throw Error(ExitStatus::try_again,
                      fmt::format("{}, {} times over, so {} was committed; wait until it is finished, "
                                  "or leave it out with --exclude",
                                  change.what(), max_rounds,
                                  committer_.has_committed_parts() ? "only a part" : "nothing"));
        }
        tracker_.notify(fmt::format("{}; it will be read again once it stops changing", change.what()));
        take_new_versions();
      }
    }
  }

 private:
  std::vector<Item*> pending_items() {
    std::vector<Item*> pending;
    for (Item& item : items_) {
      if (item.id.empty() && item.kind != Item::Kind::ignored) pending.push_back(&item);
    }
    return pending;
  }

  void expect_pending() {
    const std::vector<Item*> pending = pending_items();
    int64_t bytes = 0;
    for (const Item* item : pending) bytes += item->source.stamp.size;
    tracker_.expect_files(std::ssize(pending), bytes);
  }

  void classify_pending() {
    constexpr int max_named = 10;
    const std::vector<Item*> pending = pending_items();
    classify(destination_, items_, pending, stop_);
    int ignored = 0;
    for (const Item* item : pending) {
      if (item->kind != Item::Kind::ignored || ++ignored > max_named) continue;
      if (options_.needs_every_file) {
        throw InputError("the .gitignore of {} excludes {}, so nothing was sent; remove that rule on the Hub",
                         options_.repo_name, printable_line(item->source.path_in_repo));
      }
      tracker_.notify(warning("NOT uploading {}, because the repository's .gitignore excludes it",
                              printable_line(item->source.path_in_repo)));
    }
    if (ignored > max_named) {
      tracker_.notify(warning("and {} more like those", ignored - max_named));
    }
  }

  UploadResult dry_run(const std::optional<std::string>& head) {
    const Repo& repo = destination_.repo;
    const bool may_ask = head && !repo.session().settings().token.empty() &&
                         repo.request_revision(options_.revision, stop_).ok();
    if (may_ask) classify_pending();
    require_within_limits(items_, start_.paths, selection_, options_.needs_every_file);
    tracker_.set_phase("comparing");
    tracker_.expect_files(std::ssize(items_), selection_.total_bytes());
    return {.url = repo.web_url(), .files = preview_changes(destination_, head, selection_, items_, stop_)};
  }

  UploadResult attempt() {
    classify_pending();
    require_within_limits(items_, start_.paths, selection_, options_.needs_every_file);
    expect_pending();
    tracker_.set_phase("sending");
    large_files_.store_small_files_in_batches(pending_items(), stop_);
    prepare(pending_items());

    tracker_.set_phase("committing");
    sleep_for(time_until_all_quiet_s(quiet_before_commit_s), stop_);
    for (const Item& item : items_) {
      if (item.kind != Item::Kind::ignored) item.source.require_unchanged();
    }
    UploadResult result = committer_.commit();
    result.kept_bytes = large_files_.kept_bytes();
    for (const Item& item : items_) {
      if (item.kind == Item::Kind::large) large_files_.shrink_journal(item);
    }
    return result;
  }

  // Gives each item its id. If one file fails, the others still finish, so that the next run need not send
  // them.
  void prepare(const std::vector<Item*>& pending) {
    std::vector<std::exception_ptr> failures(pending.size());
    std::vector<std::exception_ptr> changes(pending.size());
    parallel_for(pending.size(), files_at_once, stop_, [&](size_t index, const Stop& stop) {
      try {
        prepare_one(*pending[index], static_cast<int64_t>(index), stop);
      } catch (const FileChanged&) {
        changes[index] = std::current_exception();
      } catch (const Error& error) {
        if (stop.stop_requested() || should_abort_upload(error)) throw;
        failures[index] = std::current_exception();
        if (pending.size() > 1) {
          tracker_.notify(fmt::format("continuing with the other files: {}", error.what()));
        }
      }
    });
    std::erase(failures, nullptr);
    std::erase(changes, nullptr);
    if (!failures.empty()) std::rethrow_exception(failures.front());
    if (!changes.empty()) std::rethrow_exception(changes.front());
  }

  void prepare_one(Item& item, int64_t priority, const Stop& stop) {
    const SourceFile& source = item.source;
    ProgressTracker::Entry progress(tracker_, source.path_in_repo, source.stamp.size);
    if (item.kind == Item::Kind::large) {
      large_files_.store(item, priority, progress, stop);
    } else {
      progress.begin_reading("hashing");
      const std::unique_ptr<File> file = source.open(stop);
      std::string id =
          git_blob_id(CheckedReader(source, *file, {0, source.stamp.size}), start_.commit, progress, stop);
      source.require_unchanged();
      item.id = std::move(id);
    }
    progress.finish();
  }

  double time_until_all_quiet_s(double quiet_s) const {
    double wait_s = 0;
    for (const Item& item : items_) {
      if (item.kind != Item::Kind::ignored) {
        wait_s = std::max(wait_s, time_until_quiet_s(item.source.stamp, quiet_s));
      }
    }
    return wait_s;
  }

  void take_new_versions() {
    tracker_.set_phase(waiting_phase);
    const double deadline_s = now_s() + max_wait_for_quiet_s;
    for (bool settled = false; !settled;) {
      sleep_for(time_until_all_quiet_s(quiet_after_change_s), stop_);
      settled = true;
      for (Item& item : items_) {
        if (item.kind == Item::Kind::ignored || !item.source.has_changed()) continue;
        item.source.stamp = stamp_of(item.source.path);
        item.id.clear();
        settled = now_s() > deadline_s;
      }
    }
  }

  ProgressTracker& tracker_;
  const UploadRequest& options_;
  const Selection& selection_;
  Stop stop_;
  Destination destination_;
  LargeFiles large_files_;
  std::vector<Item> items_;
  Committer committer_;
  Revision start_;
};

void require_valid(const HubSettings& settings, const UploadRequest& options) {
  require_valid(options.repo(), options.revision);
  if (is_git_id(options.revision)) {
    throw InputError("--revision must be a branch; files cannot be added to a commit");
  }
  if (options.make_public && options.insists_on_private) {
    throw InputError("--public and --private contradict each other; give only one");
  }
  if (trim(options.commit_message).empty() || find_invalid_utf8(options.commit_message)) {
    throw InputError("--commit-message must be UTF-8 text that is not blank");
  }
  if (settings.token.empty() && !options.dry_run) {
    throw InputError(
        "there is no token in HF_TOKEN or {}; set HF_TOKEN to one that may write, or run 'hf auth login'",
        settings.token_origin);
  }
}

// Written so that NaN fails.
void require_between(const char* option, double value, double least, double most) {
  if (value >= least && value <= most) return;
  throw InputError("the upload's {} must be from {:g} to {:g}, not {:g}", option, least, most, value);
}

HubSettings settings_for(const UploadOptions& options) {
  require_between("connections", options.connections, 1, connections_limit);
  require_between("timeout", options.timeout.count(), min_timeout_s, max_wait_s);
  require_between("retry_for", options.retry_for.count(), 0, max_wait_s);
  if (options.limit_bytes_per_s != 0) {
    require_between("limit_bytes_per_s", options.limit_bytes_per_s, min_rate_limit, max_rate_limit);
  }
  HubSettings settings = HubSettings::from_environment(options.endpoint, options.token);
  settings.max_connections = options.connections;
  settings.retry_for_s = options.retry_for.count();
  settings.network.idle_timeout_s = options.timeout.count();
  settings.network.send_limit_bytes_per_s = options.limit_bytes_per_s;
  return settings;
}

}  // namespace

void prepare_repository(const HubSettings& settings, const UploadRequest& options, const Observer& observer) {
  require_valid(settings, options);
  with_repo(settings, options.repo(), observer, [&](const Repo& repo, const Stop& stop) {
    // The run's duration is unknown, so warn of any expiry.
    warn_of_expiring_login(repo.session(), std::numeric_limits<int32_t>::max());
    return open_for_writing({repo, options.revision, options.create_pull_request}, options, 0, stop);
  });
}

UploadResult upload(const HubSettings& settings, const UploadRequest& options, const Observer& observer) {
  ProgressTracker tracker;
  UploadResult result;
  tracker.run(observer, [&](const Stop& stop) {
    const Selection selection(options, settings.token,
                              [&](const Message& message) { tracker.notify(message); });
    require_valid(settings, options);
    HubSession session(settings, tracker);
    const std::optional<FileLock> lock = options.dry_run ? std::nullopt : claim(settings, options);
    result = Uploader(session, options, selection, stop).run();
    result.files.insert(result.files.end(), selection.ignored().begin(), selection.ignored().end());
    result.sent_bytes = session.moved_bytes();
    result.retries = session.retries();
  });
  return result;
}

UploadResult upload(const Path& source, const std::string& repo, const UploadOptions& options,
                    const Notify& notify) {
  Observer observer{.notify = notify, .stop = options.stop};
  // By reference, so that a callback with state of its own sees all of its calls.
  if (options.progress) observer.progress = std::cref(options.progress);
  return upload(settings_for(options), {options, source, repo}, observer);
}

}  // namespace zrun::hub

zrun::UploadResult zrun::upload(const std::filesystem::path& source, const std::string& repo,
                                const UploadOptions& options) {
  return hub::upload(source, repo, options, [&](const Message& message) {
    if (options.notify) options.notify(message.line());
  });
}
