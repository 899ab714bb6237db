#include "hub_upload/up/xet_transport.h"

#include <sys/mman.h>

#include "core/hash.h"
#include "hub_upload/up/chunk_index.h"
#include "hub_upload/up/source_file.h"
#include "hub_upload/xet/shard.h"
#include "hub_upload/xet/xorb.h"

namespace zrun::hub {
namespace {

// A xorb's end is only known once the chunk after it has been seen.
constexpr int64_t window_bytes = xet::max_xorb_bytes + xet::max_chunk_bytes;
constexpr int64_t buffer_bytes = xet::xorb_headroom_bytes + window_bytes;
// So that the next xorbs are ready when a connection becomes free.
constexpr int buffers_ahead = 2;
constexpr int max_buffers = 24;
// Enough for a file of about 32 GB in one shard.
constexpr int64_t max_listed_bytes = 24 * mebi;

// `window` holds window_bytes, or the rest of the file.
std::vector<xet::Chunk> cut_xorb(std::span<const std::byte> window, ResumableSha256& file_hash) {
  std::vector<xet::Chunk> chunks;
  for (int64_t taken = 0; taken < std::ssize(window);) {
    const int64_t size = xet::first_chunk_size(window.subspan(taken));
    if (taken + size > xet::max_xorb_bytes) break;
    chunks.push_back(xet::hash_chunk(window.subspan(taken, size)));
    file_hash.update(window.subspan(taken, size));
    taken += size;
  }
  return chunks;
}

class XetSender {
 public:
  XetSender(XetTransport& transport, FileJob& job, const std::string& remote_id)
      : transport_(transport), store_(transport.store), job_(job) {
    if (!remote_id.empty()) previous_ = ChunkIndex::read(index_path(remote_id));
  }

  // The shard is sent in every run, since nothing else tells whether this repository still knows the file.
  void send(const Stop& stop) {
    send_xorbs(stop);
    std::optional<ShardRejection> rejection = register_file(stop);
    if (rejection && !rejection->misses_xorbs) {
      sleep_for(1, stop);
      rejection = register_file(stop);
    }
    // The store may hide why it rejects a shard, so any rejection can mean a lost xorb. First resend the
    // xorbs that it reports missing. If that does not help, resend without asking.
    for (const Trust trust : {Trust::any, Trust::none}) {
      if (!rejection) break;
      if (!forget_suspect_xorbs(*rejection, trust, stop)) continue;
      job_.notify("sending again what the Hub has dropped, since " + rejection->text);
      send_xorbs(stop);
      rejection = register_file(stop);
    }
    if (rejection) {
      throw SystemError("cannot {}: {}; if this persists, pass --transport lfs", job_.action(),
                        rejection->text);
    }
    save_index();
  }

 private:
  using ShardRejection = XetStore::ShardRejection;
  using Trust = XorbWriter::Trust;

  // A range of the file, whose new chunks form one xorb.
  struct Xorb {
    Range range;
    std::vector<xet::Chunk> chunks;
    BufferPool::Buffer buffer;  // Holds the chunks already, if they have just been cut.

    std::span<std::byte> memory() const { return {buffer.get(), buffer_bytes}; }
    std::span<std::byte> room_for(int64_t bytes) const {
      return memory().subspan(xet::xorb_headroom_bytes, bytes);
    }
  };

  Path index_path(const std::string& sha256_in_hex) const {
    return chunk_index_path(job_.session.settings().journal_folder, store_.repo().web_url(), sha256_in_hex);
  }

  void for_each_packing(const std::function<void(Range, const Packing&)>& visit) {
    job_.journal.for_each_cut(
        [&](Range range, const std::vector<xet::Chunk>& chunks) { visit(range, previous_.pack(chunks)); });
  }

  // Removes the xorbs that may be lost from the journal, and returns false if there are none. Xorbs from this
  // run are suspected only if the store blames a xorb, or if checking them is cheap.
  bool forget_suspect_xorbs(const ShardRejection& rejection, Trust trust, const Stop& stop) {
    previous_ = {};
    trust_ = trust;
    std::set<xet::Hash> all;
    xet::Hash newest{};  // The last that the store would drop.
    for_each_packing([&](Range /*range*/, const Packing& packing) { all.insert(newest = packing.new_xorb); });
    const bool suspects_all =
        rejection.misses_xorbs ||
        (trust == Trust::any && (transport_.writer.has_used_grants() || store_.has_xorb(newest, stop)));
    if (suspects_all) written_.clear();
    if (std::ranges::includes(written_, all)) return false;
    job_.journal.forget_xorbs();
    for (const xet::Hash& hash : written_) job_.journal.record_stored(hash);
    return true;
  }

  void send_xorbs(const Stop& stop) {
    const auto is_journalled = [&](const Packing& packing) {
      return job_.journal.is_stored(packing.new_xorb);
    };
    int64_t journalled_bytes = 0;
    for_each_packing([&](Range range, const Packing& packing) {
      journalled_bytes += is_journalled(packing) ? range.size() : 0;
    });
    job_.begin_sending(journalled_bytes);
    started_.clear();
    TaskGroup::run(stop, [&](TaskGroup& group) {
      job_.journal.for_each_cut([&](Range range, const std::vector<xet::Chunk>& chunks) {
        const Packing packing = previous_.pack(chunks);
        if (started_.contains(packing.new_xorb) || !is_journalled(packing)) start(group, {range, chunks});
      });
      cut_the_rest(group);
    });
    if (const int64_t found_bytes = job_.kept_bytes - journalled_bytes; found_bytes > 0) {
      job_.notify(fmt::format("kept {} that the Hub already had", format_bytes(found_bytes)));
    }
  }

  Xorb cut_one(int64_t offset, ResumableSha256& file_hash, const Stop& stop) {
    Xorb xorb{.range = {offset, offset}, .buffer = transport_.buffers.borrow(stop)};
    const std::span window = xorb.room_for(std::min(window_bytes, job_.size() - offset));
    CheckedReader(job_.source, job_.file, {offset, offset + std::ssize(window)}).read_at(offset, window);
    job_.source.require_unchanged();
    xorb.chunks = cut_xorb(window, file_hash);
    for (const xet::Chunk& chunk : xorb.chunks) xorb.range.end += chunk.size;
    job_.journal.record_cut(xorb.chunks, xorb.range.end, file_hash);
    return xorb;
  }

  void cut_the_rest(TaskGroup& group) {
    const Journal::Facts facts = job_.journal.facts();
    ResumableSha256 file_hash(facts.cut.sha256_state(), facts.cut.size());
    for (int64_t offset = facts.cut.size(); offset < job_.size();) {
      Xorb xorb = cut_one(offset, file_hash, group.stop());
      offset = xorb.range.end;
      start(group, std::move(xorb));
    }
    const std::string digest = file_hash.finish();
    if (facts.sha256.empty()) job_.journal.record_sha256(digest);
    if (!facts.sha256.empty() && facts.sha256 != digest) job_.start_over();
  }

  void start(TaskGroup& group, Xorb xorb) {
    const Packing packing = previous_.pack(xorb.chunks);
    if (started_.contains(packing.new_xorb)) return job_.progress.advance(xorb.range.size());
    if (packing.new_chunks.empty() || job_.journal.is_stored(packing.new_xorb)) {
      job_.kept_bytes += xorb.range.size();
      return job_.progress.advance(xorb.range.size());
    }
    started_.insert(packing.new_xorb);
    const bool is_read = xorb.buffer != nullptr;
    if (!is_read) xorb.buffer = transport_.buffers.borrow(group.stop());
    Semaphore::Permit connection = job_.session.pool().acquire(xorb.range.size(), group.stop());
    group.start([this, is_read, stop = group.stop(), owned = std::move(xorb), held = std::move(connection)] {
      store(owned, is_read, stop);
    });
  }

  void store(const Xorb& xorb, bool is_read, const Stop& stop) {
    ProgressTracker::Part part_progress(job_.progress, xorb.range.size());
    const Packing packing = previous_.pack(xorb.chunks);
    int64_t new_bytes = 0;
    const auto make_body = [&] {
      if (!is_read) read_again(xorb);
      new_bytes = keep_new_chunks(xorb, packing);
      return xorb.memory().first(xet::encode_xorb_in_place(xorb.memory(), packing.new_chunks));
    };
    const bool is_old = trust_ == Trust::any && job_.journal.is_stale(packing.new_xorb);
    const bool was_sent = transport_.writer.write(
        {job_.action(), packing.new_xorb, make_body, is_old ? Trust::grants : trust_}, part_progress, stop);
    job_.kept_bytes += xorb.range.size() - (was_sent ? new_bytes : 0);
    job_.journal.record_stored(packing.new_xorb);
    part_progress.complete();
    const std::scoped_lock lock(mutex_);
    if (was_sent) written_.insert(packing.new_xorb);
  }

  // Moves the new chunks to the start of the buffer, and returns their total size.
  static int64_t keep_new_chunks(const Xorb& xorb, const Packing& packing) {
    std::byte* const room = xorb.room_for(xorb.range.size()).data();
    int64_t from = 0;
    int64_t to = 0;
    for (const Term& term : packing.terms) {
      int64_t bytes = 0;
      for (const xet::Chunk& chunk : term.chunks) bytes += chunk.size;
      if (term.is_new && from != to) std::memmove(room + to, room + from, bytes);
      to += term.is_new ? bytes : 0;
      from += bytes;
    }
    return to;
  }

  void read_again(const Xorb& xorb) {
    std::span<std::byte> bytes = xorb.room_for(xorb.range.size());
    CheckedReader(job_.source, job_.file, xorb.range).read_at(xorb.range.begin, bytes);
    job_.source.require_unchanged();
    for (const xet::Chunk& chunk : xorb.chunks) {
      if (xet::hash_chunk(bytes.first(chunk.size)) != chunk) job_.start_over();
      bytes = bytes.subspan(chunk.size);
    }
  }

  std::optional<ShardRejection> register_file(const Stop& stop) {
    job_.progress.set_phase("finishing");
    // A shard takes a thousandth of its file's size, and a few times that while it is built.
    const Semaphore::Permit exclusive = job_.size() > gibi ? transport_.large_shard.acquire(stop) : nullptr;
    const auto post = [&](std::string_view body) {
      const Semaphore::Permit connection = job_.session.pool().acquire(std::ssize(body), stop);
      return store_.post_shard(job_.action(), body, stop);
    };
    xet::ShardBuilder builder;
    std::optional<ShardRejection> rejection;
    for_each_packing([&](Range /*range*/, const Packing& packing) {
      if (rejection) return;
      if (!packing.new_chunks.empty()) builder.list_xorb(packing.new_chunks);
      for (const Term& term : packing.terms) builder.add_term(term.xorb, term.first_chunk, term.chunks);
      if (builder.listed_bytes() > max_listed_bytes) rejection = post(builder.take_shard());
    });
    if (rejection) return rejection;
    builder.end_file(job_.journal.facts().sha256);
    return post(builder.take_shard());
  }

  // The index lets the upload of the file's next version skip unchanged chunks.
  void save_index() {
    RecordLog log;
    const Path path = index_path(to_hex(job_.journal.facts().sha256));
    if (!log.try_open(path, [](const Message& /*message*/) {})) return;
    log.clear();
    for_each_packing([&](Range /*range*/, const Packing& packing) {
      for (const Term& term : packing.terms) ChunkIndex::append(log, term);
    });
  }

  XetTransport& transport_;
  XetStore& store_;
  FileJob& job_;
  ChunkIndex previous_;
  Trust trust_ = Trust::any;
  std::mutex mutex_;
  std::set<xet::Hash> written_;  // Written by this run.
  std::set<xet::Hash> started_;
};

}  // namespace

BufferPool::~BufferPool() {
  for (std::byte* buffer : spare_) ::munmap(buffer, bytes_each_);
}

BufferPool::Buffer BufferPool::borrow(const Stop& stop) {
  Semaphore::Permit permit = lent_.acquire(stop);
  std::unique_lock lock(mutex_);
  if (spare_.empty()) {
    void* memory = ::mmap(nullptr, bytes_each_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    ::madvise(memory, bytes_each_, MADV_HUGEPAGE);
    spare_.push_back(static_cast<std::byte*>(memory));
  }
  std::byte* const buffer = spare_.back();
  spare_.pop_back();
  lock.unlock();
  return {buffer, [this, held = std::move(permit)](std::byte* returned) {
            const std::scoped_lock returning(mutex_);
            spare_.push_back(returned);
          }};
}

XetTransport::XetTransport(const Destination& destination)
    : store(destination),
      buffers(std::min(store.session().settings().max_connections + buffers_ahead, max_buffers),
              buffer_bytes) {}

void send_by_xet(XetTransport& transport, FileJob& job, const std::string& remote_id, const Stop& stop) {
  XetSender(transport, job, remote_id).send(stop);
}

}  // namespace zrun::hub
