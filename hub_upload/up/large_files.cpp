#include "hub_upload/up/large_files.h"

#include <thread>

#include "core/hash.h"
#include "hub_upload/up/checked_reader.h"
#include "hub_upload/up/lfs_transport.h"
#include "hub_upload/up/shared_xorbs.h"

namespace zrun::hub {
namespace {

constexpr int64_t hash_saving_interval_bytes = 256 * mebi;

constexpr int64_t max_sharing_file_bytes = 2 * mebi;
// A batch has one shard, and its LFS addresses must not expire before their turn.
constexpr int64_t max_batch_bytes = 64 * mebi;
constexpr int64_t most_files_per_batch = 1024;
constexpr int64_t most_files_per_lfs_call = 256;
constexpr size_t batches_at_once = 2;

std::vector<std::vector<Item*>> batches_among(std::span<Item* const> items) {
  std::vector<std::vector<Item*>> batches;
  int64_t bytes = 0;
  for (Item* item : items) {
    const int64_t size = item->source.stamp.size;
    if (item->kind != Item::Kind::large || size > max_sharing_file_bytes) continue;
    if (batches.empty() || bytes + size > max_batch_bytes ||
        std::ssize(batches.back()) == most_files_per_batch) {
      batches.emplace_back();
      bytes = 0;
    }
    batches.back().push_back(item);
    bytes += size;
  }
  return batches;
}

// Swallows what may be the fault of a single file, which must not hold up the others.
void leave_failure_for_later(const Stop& stop, const std::function<void()>& work) {
  try {
    work();
  } catch (const Refusal& refusal) {
    if (refusal.is_general()) throw;
  } catch (const DamagedFile&) {
    throw;
  } catch (const WrongTransport&) {
    throw;
  } catch (const Error&) {
    throw_if_stopped(stop);
  }
}

void count_as_done(ProgressBoard& board, Item& item, const std::string& digest, bool was_sent) {
  ProgressBoard::Line line(board, item.source.path_in_repo, item.source.stamp.size);
  line.begin_transfer("finishing");
  if (was_sent) line.advance(item.source.stamp.size);
  line.finish();
  item.id = to_hex(digest);
}

// More files at once than there are cores would only delay the first byte of each.
int hashing_threads() { return std::max(static_cast<int>(std::thread::hardware_concurrency()), 2); }

}  // namespace

LargeFiles::LargeFiles(const Destination& destination, Transport wanted)
    : destination_(destination),
      link_(destination.repo.link()),
      wanted_(wanted == Transport::automatic && link_.settings().xet_disabled ? Transport::lfs : wanted),
      xet_store_(destination),
      xet_(xet_store_, link_.settings().most_connections),
      hashing_(hashing_threads()) {}

// Known digests get a journal of their own, so that all that it vouches for has been checked against them.
Path LargeFiles::journal_path_of(const SourceFile& source) const {
  const std::string checks = source.digests == nullptr ? "" : "//" + source.digests->fingerprint();
  return journal_path(link_.settings().journal_folder, destination_.repo.web_url(), destination_.revision,
                      source.path_in_repo + checks);
}

void LargeFiles::wait_for_log(RecordLog& log, const SourceFile& source, const Stop& stop) {
  const auto warn = [this](const Message& trouble) {
    if (warned_of_disk_.exchange(true)) return;
    link_.board().say(
        warning("{}; going on without a journal, so a restart would keep less. XDG_STATE_HOME moves it",
                trouble.text));
  };
  while (!log.try_open(journal_path_of(source), warn)) {
    link_.say_once(printable_line(source.path_in_repo) + ": waiting for another zupload that is sending it");
    sleep_for(0.1, stop);
  }
}

void LargeFiles::with_journal(const SourceFile& source, const Stop& stop,
                              const std::function<void(Journal&)>& work) {
  RecordLog log;
  wait_for_log(log, source, stop);
  Journal journal(log, destination_.repo.web_url(), source);
  work(journal);
}

void LargeFiles::with_job(const SourceFile& source, int64_t place_in_queue, ProgressBoard::Line& line,
                          const Stop& stop, const std::function<void(FileJob&)>& work) {
  const std::unique_ptr<File> file = source.open(stop);
  with_journal(source, stop, [&](Journal& journal) {
    if (const KnownDigests* known = source.digests; known != nullptr && !known->sha256.empty()) {
      if (journal.facts().sha256.empty()) journal.record_sha256(known->sha256);
    }
    FileJob job{link_, source, *file, journal, line, place_in_queue};
    work(job);
    kept_bytes_ += job.kept_bytes;
  });
}

void LargeFiles::store(Item& item, int64_t place_in_queue, ProgressBoard::Line& line, const Stop& stop) {
  with_job(item.source, place_in_queue, line, stop, [&](FileJob& job) {
    if (!item.remote_id.empty()) compute_sha256(job, stop);
    const bool is_there = !item.remote_id.empty() && item.remote_id == to_hex(job.journal.facts().sha256);
    if (!is_there && !(goes_by_xet(job.journal.facts(), stop) &&
                       try_xet([&] { xet_.send(job, item.remote_id, stop); }, stop))) {
      compute_sha256(job, stop);
      send_by_lfs(destination_, job, std::nullopt, stop);
    }
    item.id = to_hex(job.journal.facts().sha256);
  });
}

// False if this file and all later ones must go by LFS.
bool LargeFiles::try_xet(const std::function<void()>& send, const Stop& stop) {
  try {
    send();
    return true;
  } catch (const XetUnavailable& reason) {
    if (wanted_ == Transport::xet) throw WrongTransport(reason.what());
    const Gate::Pass alone = choosing_.enter(stop);
    if (std::exchange(xet_state_, XetState::absent) != XetState::absent) {
      link_.board().say(note("large files go by LFS, because {}", reason.what()));
    }
    return false;
  }
}

void LargeFiles::store_small_ones_together(std::span<Item* const> items, const Stop& stop) {
  const std::vector<std::vector<Item*>> batches = batches_among(items);
  for_each_in_parallel(batches.size(), batches_at_once, stop, [&](size_t index, const Stop& batch_stop) {
    leave_failure_for_later(batch_stop, [&] { store_batch(batches[index], batch_stop); });
  });
}

// Empty if the file cannot be read as it was.
std::string LargeFiles::sha256_of(const Item& item, const Stop& stop) {
  std::string digest;
  ProgressBoard::Line line(link_.board(), item.source.path_in_repo, item.source.stamp.size);
  leave_failure_for_later(stop, [&] {
    with_job(item.source, 0, line, stop, [&](FileJob& job) {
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
    if (to_hex(digest) == item->remote_id) count_as_done(link_.board(), *item, digest, false);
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
  if (goes_by_xet({}, stop) && try_xet([&] { send_batch_by_xet(batch, stop); }, stop)) return;
  for_each_chunk({0, std::ssize(batch)}, most_files_per_lfs_call, [&](Range range) {
    leave_failure_for_later(
        stop, [&] { send_batch_by_lfs(std::span(batch).subspan(range.begin, range.size()), stop); });
  });
}

// The first file's journal notes the xorbs of all.
void LargeFiles::send_batch_by_xet(std::span<Item* const> batch, const Stop& stop) {
  std::vector<std::string> digests;
  with_journal(batch.front()->source, stop, [&](Journal& journal) {
    digests = send_in_shared_xorbs(xet_, batch, journal, kept_bytes_, stop);
  });
  for (size_t index = 0; index < batch.size(); ++index) {
    if (digests[index].empty()) continue;
    with_journal(batch[index]->source, stop,
                 [&](Journal& journal) { journal.record_sha256(digests[index]); });
    count_as_done(link_.board(), *batch[index], digests[index], true);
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
  const std::map<std::string, LfsOffer> offers = ask_for_lfs_uploads(destination_, objects, stop);
  const auto send = [&](size_t index, const Stop& file_stop) {
    const std::string& digest = objects[index].sha256;
    if (!offers.contains(digest)) return;
    const std::vector<Item*>& copies = by_digest.at(digest);
    const SourceFile& source = copies.front()->source;
    leave_failure_for_later(file_stop, [&] {
      ProgressBoard::Line line(link_.board(), source.path_in_repo, source.stamp.size);
      with_job(source, 0, line, file_stop, [&](FileJob& job) {
        compute_sha256(job, file_stop);  // The journal may have had no disk.
        if (job.journal.facts().sha256 != digest) job.start_over();
        send_by_lfs(destination_, job, offers.at(digest), file_stop);
      });
      line.finish();
      copies.front()->id = to_hex(digest);
      for (Item* copy : std::span(copies).subspan(1)) count_as_done(link_.board(), *copy, digest, false);
    });
  };
  for_each_in_parallel(objects.size(), link_.settings().most_connections, stop, send);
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
  const Gate::Pass turn = hashing_.enter(stop, 0, job.place_in_queue);
  job.line.begin_reading("hashing", known.size());
  ResumableSha256 hash(known.sha256_state(), known.size());
  for_each_chunk({known.size(), job.size()}, hash_saving_interval_bytes, [&](Range stretch) {
    read_in_blocks(CheckedReader(job.source, job.file, stretch), stretch, job.line, stop,
                   [&](std::span<const std::byte> bytes) { hash.update(bytes); });
    job.source.require_unchanged();
    if (stretch.end < job.size()) job.journal.record_hashed_prefix(stretch.end, hash);
  });
  job.journal.record_sha256(hash.finish());
}

// A file that is under way stays with its transport.
bool LargeFiles::goes_by_xet(const Journal::Facts& facts, const Stop& stop) {
  if (wanted_ == Transport::lfs) return false;
  const bool has_parts = facts.multipart && !facts.etags.empty();
  const bool has_gone_by_lfs = !facts.sha256.empty() && facts.sha256 == facts.lfs_finished_sha256;
  if (wanted_ == Transport::automatic && (has_parts || has_gone_by_lfs)) return false;
  const Gate::Pass alone = choosing_.enter(stop);
  if (xet_state_ == XetState::unknown) xet_state_ = find_xet_state(stop);
  return xet_state_ == XetState::usable || (xet_state_ == XetState::unreachable && facts.has_stored_xorbs);
}

LargeFiles::XetState LargeFiles::find_xet_state(const Stop& stop) {
  if (const std::optional<std::string> reason = xet_store_.why_not_offered(stop)) {
    if (wanted_ == Transport::xet) throw WrongTransport(*reason);
    link_.board().say(note("{}, so large files go by LFS", *reason));
    return XetState::absent;
  }
  if (wanted_ == Transport::xet) return XetState::usable;
  // Firewalls often admit the Hub and its storage, but not the host of the Xet store.
  if (const std::optional<std::string> reason = xet_store_.why_not_reachable(stop)) {
    link_.board().say(note("large files go by LFS, because {}", *reason));
    return XetState::unreachable;
  }
  return XetState::usable;
}

}  // namespace zrun::hub
