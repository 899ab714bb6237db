#include "hub_upload/up/large_files.h"

#include "core/control_groups.h"
#include "core/hash.h"
#include "hub_upload/up/source_file.h"

namespace zrun::hub {
namespace {

constexpr int64_t hash_saving_interval_bytes = 256 * mebi;

constexpr int64_t max_sharing_file_bytes = 2 * mebi;
// A batch has one shard, and its LFS URLs must not expire before they are used.
constexpr int64_t max_batch_bytes = 64 * mebi;
constexpr int64_t max_files_per_batch = 1024;
constexpr int64_t max_files_per_lfs_call = 256;
constexpr size_t batches_at_once = 2;

std::vector<std::vector<Item*>> batches_among(std::span<Item* const> items) {
  std::vector<std::vector<Item*>> batches;
  int64_t bytes = 0;
  for (Item* item : items) {
    const int64_t size = item->source.stamp.size;
    if (item->kind != Item::Kind::large || size > max_sharing_file_bytes) continue;
    if (batches.empty() || bytes + size > max_batch_bytes ||
        std::ssize(batches.back()) == max_files_per_batch) {
      batches.emplace_back();
      bytes = 0;
    }
    batches.back().push_back(item);
    bytes += size;
  }
  return batches;
}

void ignore_per_file_errors(const Stop& stop, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (should_abort_upload(error)) throw;
    throw_if_stopped(stop);
  }
}

void count_as_done(ProgressTracker& tracker, Item& item, const std::string& digest, bool was_sent) {
  ProgressTracker::Entry progress(tracker, item.source.path_in_repo, item.source.stamp.size);
  progress.begin_transfer("finishing");
  if (was_sent) progress.advance(item.source.stamp.size);
  progress.finish();
  item.id = to_hex(digest);
}

// More files at once than there are cores would only delay the first byte of each.
int hashing_threads() { return std::max(usable_cores(), 2); }

}  // namespace

bool should_abort_upload(const Error& error) {
  const auto* failed_request = dynamic_cast<const RequestError*>(&error);
  return dynamic_cast<const WrongTransport*>(&error) != nullptr ||
         dynamic_cast<const DamagedFile*>(&error) != nullptr ||
         (failed_request != nullptr && failed_request->affects_all_files());
}

LargeFiles::LargeFiles(const Destination& destination, Transport wanted)
    : destination_(destination),
      session_(destination.repo.session()),
      wanted_(wanted == Transport::automatic && session_.settings().xet_disabled ? Transport::lfs : wanted),
      xet_(destination),
      hashing_(hashing_threads()) {}

// A file with known digests gets a separate journal, so that everything in it has been checked against them.
Path LargeFiles::journal_path_of(const SourceFile& source) const {
  const std::string checks = source.digests == nullptr ? "" : "//" + source.digests->fingerprint();
  return journal_path(session_.settings().journal_folder, destination_.repo.web_url(), destination_.revision,
                      source.path_in_repo + checks);
}

void LargeFiles::with_journal(const SourceFile& source, const Stop& stop,
                              const std::function<void(Journal&)>& work) {
  const auto warn = [this](const Message& trouble) {
    if (warned_of_disk_.exchange(true)) return;
    session_.tracker().notify(
        warning("{}; continuing without a journal, so an interrupted upload would resend more; set "
                "XDG_STATE_HOME to keep journals elsewhere",
                trouble.text));
  };
  RecordLog log;
  while (!log.try_open(journal_path_of(source), warn)) {
    session_.notify_once(printable_line(source.path_in_repo) +
                         ": waiting for another zupload that is sending it");
    sleep_for(0.1, stop);
  }
  Journal journal(log, destination_.repo.web_url(), source);
  work(journal);
}

void LargeFiles::with_job(const SourceFile& source, int64_t priority, ProgressTracker::Entry& progress,
                          const Stop& stop, const std::function<void(FileJob&)>& work) {
  const std::unique_ptr<File> file = source.open(stop);
  with_journal(source, stop, [&](Journal& journal) {
    if (const KnownDigests* known = source.digests; known != nullptr && !known->sha256.empty()) {
      if (journal.facts().sha256.empty()) journal.record_sha256(known->sha256);
    }
    FileJob job{session_, source, *file, journal, progress, priority};
    work(job);
    kept_bytes_ += job.kept_bytes;
  });
}

void LargeFiles::store(Item& item, int64_t priority, ProgressTracker::Entry& progress, const Stop& stop) {
  with_job(item.source, priority, progress, stop, [&](FileJob& job) {
    if (!item.remote_id.empty()) compute_sha256(job, stop);
    const bool is_there = !item.remote_id.empty() && item.remote_id == to_hex(job.journal.facts().sha256);
    if (!is_there && !(should_use_xet(job.journal.facts(), stop) &&
                       try_xet([&] { send_by_xet(xet_, job, item.remote_id, stop); }, stop))) {
      compute_sha256(job, stop);
      send_by_lfs(destination_, job, std::nullopt, stop);
    }
    item.id = to_hex(job.journal.facts().sha256);
  });
}

// Returns false if this file and all later ones must use LFS.
bool LargeFiles::try_xet(const std::function<void()>& send, const Stop& stop) {
  try {
    send();
    return true;
  } catch (const XetUnavailable& reason) {
    if (wanted_ == Transport::xet) throw WrongTransport(reason.what());
    const Semaphore::Permit exclusive = transport_lock_.acquire(stop);
    if (std::exchange(xet_state_, XetState::absent) != XetState::absent) {
      session_.tracker().notify(note("using LFS for large files, because {}", reason.what()));
    }
    return false;
  }
}

void LargeFiles::store_small_files_in_batches(std::span<Item* const> items, const Stop& stop) {
  const std::vector<std::vector<Item*>> batches = batches_among(items);
  parallel_for(batches.size(), batches_at_once, stop, [&](size_t index, const Stop& batch_stop) {
    ignore_per_file_errors(batch_stop, [&] { store_batch(batches[index], batch_stop); });
  });
}

// Returns an empty string if the file has changed or cannot be read.
std::string LargeFiles::sha256_of(const Item& item, const Stop& stop) {
  std::string digest;
  ProgressTracker::Entry progress(session_.tracker(), item.source.path_in_repo, item.source.stamp.size);
  ignore_per_file_errors(stop, [&] {
    with_job(item.source, 0, progress, stop, [&](FileJob& job) {
      compute_sha256(job, stop);
      digest = job.journal.facts().sha256;
    });
  });
  return digest;
}

void LargeFiles::store_batch(std::vector<Item*> batch, const Stop& stop) {
  for (Item* item : batch) {
    if (item->remote_id.empty()) continue;
    const std::string digest = sha256_of(*item, stop);
    if (to_hex(digest) == item->remote_id) count_as_done(session_.tracker(), *item, digest, false);
  }
  // A file that an earlier run sent in a xorb of its own would be sent again in a shared one.
  std::erase_if(batch, [&](const Item* item) {
    bool is_settled = !item->id.empty();
    if (!is_settled) {
      with_journal(item->source, stop,
                   [&](Journal& journal) { is_settled = journal.facts().cut.size() > 0; });
    }
    return is_settled;
  });
  if (batch.size() < 2) return;
  if (should_use_xet({}, stop) && try_xet([&] { send_batch_by_xet(batch, stop); }, stop)) return;
  for_each_chunk({0, std::ssize(batch)}, max_files_per_lfs_call, [&](Range range) {
    ignore_per_file_errors(
        stop, [&] { send_batch_by_lfs(std::span(batch).subspan(range.begin, range.size()), stop); });
  });
}

// The first file's journal records the xorbs of the whole batch.
void LargeFiles::send_batch_by_xet(std::span<Item* const> batch, const Stop& stop) {
  std::vector<std::string> digests;
  with_journal(batch.front()->source, stop, [&](Journal& journal) {
    digests = send_in_shared_xorbs(xet_, batch, journal, kept_bytes_, stop);
  });
  for (size_t index = 0; index < batch.size(); ++index) {
    if (digests[index].empty()) continue;
    with_journal(batch[index]->source, stop,
                 [&](Journal& journal) { journal.record_sha256(digests[index]); });
    count_as_done(session_.tracker(), *batch[index], digests[index], true);
  }
}

void LargeFiles::send_batch_by_lfs(std::span<Item* const> batch, const Stop& stop) {
  std::map<std::string, std::vector<Item*>> by_digest;
  std::vector<LfsObject> objects;
  for (Item* item : batch) {
    const std::string digest = sha256_of(*item, stop);
    if (digest.empty()) continue;
    if (!by_digest.contains(digest)) objects.push_back({digest, item->source.stamp.size});
    by_digest[digest].push_back(item);
  }
  if (objects.empty()) return;
  const std::map<std::string, LfsOffer> offers = request_lfs_uploads(destination_, objects, stop);
  const auto send = [&](size_t index, const Stop& file_stop) {
    const std::string& digest = objects[index].sha256;
    if (!offers.contains(digest)) return;
    const std::vector<Item*>& copies = by_digest.at(digest);
    const SourceFile& source = copies.front()->source;
    ignore_per_file_errors(file_stop, [&] {
      ProgressTracker::Entry progress(session_.tracker(), source.path_in_repo, source.stamp.size);
      with_job(source, 0, progress, file_stop, [&](FileJob& job) {
        compute_sha256(job, file_stop);  // The journal may not have been saved.
        if (job.journal.facts().sha256 != digest) job.start_over();
        send_by_lfs(destination_, job, offers.at(digest), file_stop);
      });
      progress.finish();
      copies.front()->id = to_hex(digest);
      for (Item* copy : std::span(copies).subspan(1)) count_as_done(session_.tracker(), *copy, digest, false);
    });
  };
  parallel_for(objects.size(), session_.settings().max_connections, stop, send);
}

void LargeFiles::shrink_journal(const Item& item) {
  RecordLog log;
  if (log.try_open(journal_path_of(item.source), [](const Message& /*message*/) {})) {
    Journal(log, destination_.repo.web_url(), item.source).reduce_to_digest();
  }
}

void LargeFiles::compute_sha256(FileJob& job, const Stop& stop) {
  const Journal::Facts facts = job.journal.facts();
  if (!facts.sha256.empty()) return;
  const proto::HashedPrefix& known =
      facts.cut.size() > facts.hashed_prefix.size() ? facts.cut : facts.hashed_prefix;
  const Semaphore::Permit permit = hashing_.acquire(stop, 0, job.priority);
  job.progress.begin_reading("hashing", known.size());
  ResumableSha256 hash(known.sha256_state(), known.size());
  for_each_chunk({known.size(), job.size()}, hash_saving_interval_bytes, [&](Range stretch) {
    read_in_blocks(CheckedReader(job.source, job.file, stretch), stretch, job.progress, stop,
                   [&](std::span<const std::byte> bytes) { hash.update(bytes); });
    job.source.require_unchanged();
    if (stretch.end < job.size()) job.journal.record_hashed_prefix(stretch.end, hash);
  });
  job.journal.record_sha256(hash.finish());
}

// A partly uploaded file keeps its transport.
bool LargeFiles::should_use_xet(const Journal::Facts& facts, const Stop& stop) {
  if (wanted_ == Transport::lfs) return false;
  const bool has_parts = facts.multipart && !facts.etags.empty();
  const bool has_gone_by_lfs = !facts.sha256.empty() && facts.sha256 == facts.lfs_finished_sha256;
  if (wanted_ == Transport::automatic && (has_parts || has_gone_by_lfs)) return false;
  const Semaphore::Permit exclusive = transport_lock_.acquire(stop);
  if (xet_state_ == XetState::unknown) xet_state_ = find_xet_state(stop);
  return xet_state_ == XetState::usable || (xet_state_ == XetState::unreachable && facts.has_stored_xorbs);
}

LargeFiles::XetState LargeFiles::find_xet_state(const Stop& stop) {
  if (const std::optional<std::string> reason = xet_.store.why_not_offered(stop)) {
    if (wanted_ == Transport::xet) throw WrongTransport(*reason);
    session_.tracker().notify(note("using LFS for large files, because {}", *reason));
    return XetState::absent;
  }
  if (wanted_ == Transport::xet) return XetState::usable;
  // Firewalls often allow the Hub and its storage, but not the host of the Xet store.
  if (const std::optional<std::string> reason = xet_.store.why_not_reachable(stop)) {
    session_.tracker().notify(note("using LFS for large files, because {}", *reason));
    return XetState::unreachable;
  }
  return XetState::usable;
}

}  // namespace zrun::hub
