#include "hub_upload/upload.h"

#include <fmt/ranges.h>

#include "core/file_lock.h"
#include "core/hash.h"
#include "hub_upload/api/login.h"
#include "hub_upload/up/access.h"
#include "hub_upload/up/checked_reader.h"
#include "hub_upload/up/commit.h"
#include "hub_upload/up/dry_run.h"
#include "hub_upload/up/large_files.h"

namespace zrun::hub {
namespace {

constexpr size_t files_at_once = 8;
// Rounds in which files may change, before the upload gives up on them.
constexpr int most_rounds = 4;
// A writer that is only pausing must get the chance to show itself before its file is committed.
constexpr double quiet_before_commit_s = 0.5;
constexpr double quiet_after_change_s = 1;
constexpr double longest_wait_for_quiet_s = 3;

// The same upload twice at once would only wait for itself, file by file.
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
    return std::nullopt;  // The journals warn of this disk.
  }
  throw Error(ExitStatus::try_again,
              fmt::format("another zupload is already sending {} to {}; wait for it, or end it",
                          options.source.string(), options.repo_name));
}

class Uploader {
 public:
  Uploader(Link& link, const UploadRequest& options, const Selection& selection, Stop stop)
      : board_(link.board()),
        options_(options),
        selection_(selection),
        stop_(std::move(stop)),
        destination_{Repo(link, options.repo()), options.revision, options.create_pull_request},
        large_files_(destination_, options.transport),
        committer_(destination_, selection, options) {
    for (const SourceFile& file : selection.files()) items_.push_back({file});
  }

  UploadResult run() {
    warn_of_expiring_login(destination_.repo.link(), login_renewal_margin_s);
    const std::optional<Revision> head =
        open_for_writing(destination_, options_, selection_.total_bytes(), stop_);
    start_ = head.value_or(Revision());
    if (options_.dry_run) return dry_run(head ? std::optional(head->commit) : std::nullopt);
    for (int round = 1;; ++round) {
      try {
        return attempt();
      } catch (const FileChanged& change) {
        if (round == most_rounds) {
          throw Error(ExitStatus::try_again,
                      fmt::format("{}, {} times over, so {} was committed; wait until it is finished, "
                                  "or leave it out with --exclude",
                                  change.what(), most_rounds,
                                  committer_.has_committed_parts() ? "only a part" : "nothing"));
        }
        board_.say(fmt::format("{}; it will be read again once it is quiet", change.what()));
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
    board_.expect_files(std::ssize(pending), bytes);
  }

  void classify_pending() {
    constexpr int most_named = 10;
    const std::vector<Item*> pending = pending_items();
    classify(destination_, items_, pending, stop_);
    int ignored = 0;
    for (const Item* item : pending) {
      if (item->kind != Item::Kind::ignored || ++ignored > most_named) continue;
      if (options_.needs_every_file) {
        throw InputError("the .gitignore of {} excludes {}, so nothing was sent; remove that rule on the Hub",
                         options_.repo_name, printable_line(item->source.path_in_repo));
      }
      board_.say(warning("NOT uploading {}, because the repository's .gitignore excludes it",
                         printable_line(item->source.path_in_repo)));
    }
    if (ignored > most_named) {
      board_.say(warning("and {} more like those", ignored - most_named));
    }
  }

  UploadResult dry_run(const std::optional<std::string>& head) {
    const Repo& repo = destination_.repo;
    const bool may_ask =
        head && !repo.link().settings().token.empty() && repo.ask_for_revision(options_.revision, stop_).ok();
    if (may_ask) classify_pending();
    require_within_limits(items_, start_.paths, selection_, options_.needs_every_file);
    board_.set_phase("comparing");
    board_.expect_files(std::ssize(items_), selection_.total_bytes());
    return {.url = repo.web_url(), .files = foresee(destination_, head, selection_, items_, stop_)};
  }

  UploadResult attempt() {
    classify_pending();
    require_within_limits(items_, start_.paths, selection_, options_.needs_every_file);
    expect_pending();
    board_.set_phase("sending");
    large_files_.store_small_ones_together(pending_items(), stop_);
    prepare(pending_items());

    board_.set_phase("committing");
    sleep_for(time_until_all_quiet_s(quiet_before_commit_s), stop_);
    for (const Item& item : items_) {
      if (item.kind != Item::Kind::ignored) item.source.require_unchanged();
    }
    UploadResult result = committer_.commit(items_, stop_);
    result.kept_bytes = large_files_.kept_bytes();
    for (const Item& item : items_) {
      if (item.kind == Item::Kind::large) large_files_.shrink_journal(item);
    }
    return result;
  }

  // Gives each its id. One file's failure lets the others finish, so that the next run need not send them.
  void prepare(const std::vector<Item*>& pending) {
    std::vector<std::exception_ptr> failures(pending.size());
    std::vector<std::exception_ptr> changes(pending.size());
    for_each_in_parallel(pending.size(), files_at_once, stop_, [&](size_t index, const Stop& stop) {
      try {
        prepare_one(*pending[index], static_cast<int64_t>(index), stop);
      } catch (const FileChanged&) {
        changes[index] = std::current_exception();
      } catch (const Error& error) {
        if (stop.stop_requested() || concerns_all_files(error)) throw;
        failures[index] = std::current_exception();
        if (pending.size() > 1) board_.say(fmt::format("going on without one file: {}", error.what()));
      }
    });
    std::erase(failures, nullptr);
    std::erase(changes, nullptr);
    if (!failures.empty()) std::rethrow_exception(failures.front());
    if (!changes.empty()) std::rethrow_exception(changes.front());
  }

  static bool concerns_all_files(const Error& error) {
    const auto* refusal = dynamic_cast<const Refusal*>(&error);
    return dynamic_cast<const WrongTransport*>(&error) != nullptr ||
           dynamic_cast<const DamagedFile*>(&error) != nullptr ||
           (refusal != nullptr && refusal->is_general());
  }

  void prepare_one(Item& item, int64_t place_in_queue, const Stop& stop) {
    const SourceFile& source = item.source;
    ProgressBoard::Line line(board_, source.path_in_repo, source.stamp.size);
    if (item.kind == Item::Kind::large) {
      large_files_.store(item, place_in_queue, line, stop);
    } else {
      line.begin_reading("hashing");
      const std::unique_ptr<File> file = source.open(stop);
      std::string id =
          git_blob_id(CheckedReader(source, *file, {0, source.stamp.size}), start_.commit, line, stop);
      source.require_unchanged();
      item.id = std::move(id);
    }
    line.finish();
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
    board_.set_phase("waiting");
    const double deadline_s = now_s() + longest_wait_for_quiet_s;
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

  ProgressBoard& board_;
  const UploadRequest& options_;
  const Selection& selection_;
  Stop stop_;
  Destination destination_;
  LargeFiles large_files_;
  Committer committer_;
  Revision start_;
  std::vector<Item> items_;
};

void require_valid(const HubSettings& settings, const UploadRequest& options) {
  require_valid(options.repo(), options.revision);
  if (is_commit_id(options.revision)) {
    throw InputError("--revision must be a branch; a commit cannot be added to");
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

}  // namespace

void prepare_repository(const HubSettings& settings, const UploadRequest& options, const Observer& observer) {
  require_valid(settings, options);
  ProgressBoard board;
  board.relay(observer, [&](const Stop& stop) {
    Link link(settings, board);
    // Nothing tells how long the run will take.
    warn_of_expiring_login(link, std::numeric_limits<int32_t>::max());
    open_for_writing({Repo(link, options.repo()), options.revision, options.create_pull_request}, options, 0,
                     stop);
  });
}

UploadResult upload(const HubSettings& settings, const UploadRequest& options, const Observer& observer) {
  ProgressBoard board;
  UploadResult result;
  board.relay(observer, [&](const Stop& stop) {
    const Selection selection(options, settings.token, [&](const Message& message) { board.say(message); });
    require_valid(settings, options);
    Link link(settings, board);
    const std::optional<FileLock> lock = options.dry_run ? std::nullopt : claim(settings, options);
    result = Uploader(link, options, selection, stop).run();
    result.files.insert(result.files.end(), selection.ignored().begin(), selection.ignored().end());
    result.sent_bytes = link.moved_bytes();
    result.retries = link.retries();
  });
  return result;
}

}  // namespace zrun::hub
