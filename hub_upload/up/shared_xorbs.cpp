#include "hub_upload/up/xet_transport.h"

#include "core/hash.h"
#include "hub_upload/up/source_file.h"
#include "hub_upload/xet/shard.h"
#include "hub_upload/xet/xorb.h"

namespace zrun::hub {
namespace {

class XorbPacker {
 public:
  XorbPacker(XetTransport& transport, Journal& journal, std::string name, int64_t bytes,
             XorbWriter::Trust trust)
      : transport_(transport),
        session_(transport.store.session()),
        journal_(journal),
        action_("send " + name),
        progress_(session_.tracker(), std::move(name), bytes),
        trust_(trust) {
    progress_.begin_transfer("sending");
  }
  XorbPacker(const XorbPacker&) = delete;
  XorbPacker& operator=(const XorbPacker&) = delete;
  // Each file gets its own progress entry once it is registered.
  ~XorbPacker() { progress_.begin_transfer("finishing"); }

  // Returns the file's SHA-256, or nothing if it must be left out.
  std::string add(const SourceFile& source, TaskGroup& group) {
    // The headroom has space for the headers of this many chunks.
    constexpr int64_t max_chunks = xet::max_xorb_bytes / xet::min_chunk_bytes;
    const int64_t size = source.stamp.size;
    if (filled_bytes_ + size > xet::max_xorb_bytes ||
        std::ssize(chunks_) + ceil_div(size, xet::min_chunk_bytes) > max_chunks) {
      close_xorb(group);
    }
    if (!buffer_) buffer_ = transport_.buffers.borrow(group.stop());
    const std::span<std::byte> bytes(buffer_.get() + xet::xorb_headroom_bytes + filled_bytes_, size);
    try {
      CheckedReader(source, *source.open(group.stop()), {0, size}).read_at(0, bytes);
      source.require_unchanged();
    } catch (const DamagedFile&) {
      throw;
    } catch (const Error&) {
      throw_if_stopped(group.stop());
      return "";
    }
    std::string digest = sha256(bytes);
    if (!digests_.insert(digest).second) return digest;
    const size_t first = chunks_.size();
    for (std::span<const std::byte> rest = bytes; !rest.empty(); rest = rest.subspan(chunks_.back().size)) {
      chunks_.push_back(xet::hash_chunk(rest.first(xet::first_chunk_size(rest))));
    }
    files_.push_back({digest, first, chunks_.size() - first});
    filled_bytes_ += size;
    return digest;
  }

  void close_xorb(TaskGroup& group) {
    BufferPool::Buffer buffer = std::move(buffer_);
    if (chunks_.empty()) return;
    const xet::Hash hash = shard_.list_xorb(chunks_);
    for (const PackedFile& file : std::exchange(files_, {})) {
      shard_.add_term(hash, static_cast<int64_t>(file.first_chunk),
                      std::span(chunks_).subspan(file.first_chunk, file.chunks));
      shard_.end_file(file.sha256);
    }
    const int64_t bytes = std::exchange(filled_bytes_, 0);
    Semaphore::Permit connection = session_.pool().acquire(bytes, group.stop());
    group.start([this, hash, bytes, stop = group.stop(), chunks = std::exchange(chunks_, {}),
                 owned = std::move(buffer), held = std::move(connection)] {
      store(hash, chunks, {owned.get(), static_cast<size_t>(xet::xorb_headroom_bytes + bytes)}, stop);
    });
  }

  bool register_files(const Stop& stop) {
    if (digests_.empty()) return true;
    progress_.set_phase("finishing");
    const std::string body = shard_.take_shard();
    const Semaphore::Permit connection = session_.pool().acquire(std::ssize(body), stop);
    return !transport_.store.post_shard(action_, body, stop);
  }

  int64_t kept_bytes() const { return kept_bytes_; }

 private:
  struct PackedFile {
    std::string sha256;
    size_t first_chunk;
    size_t chunks;
  };

  void store(const xet::Hash& hash, std::span<const xet::Chunk> chunks, std::span<std::byte> memory,
             const Stop& stop) {
    const int64_t bytes = std::ssize(memory) - xet::xorb_headroom_bytes;
    ProgressTracker::Part part_progress(progress_, bytes);
    bool was_sent = false;
    if (!journal_.is_stored(hash)) {
      const auto make_body = [&] { return memory.first(xet::encode_xorb_in_place(memory, chunks)); };
      const bool is_old = trust_ == XorbWriter::Trust::any && journal_.is_stale(hash);
      was_sent = transport_.writer.write(
          {action_, hash, make_body, is_old ? XorbWriter::Trust::grants : trust_}, part_progress, stop);
      journal_.record_stored(hash);
    }
    if (!was_sent) kept_bytes_ += bytes;
    part_progress.complete();
  }

  XetTransport& transport_;
  HubSession& session_;
  Journal& journal_;
  std::string action_;
  ProgressTracker::Entry progress_;
  XorbWriter::Trust trust_;
  xet::ShardBuilder shard_;
  std::set<std::string> digests_;
  std::atomic<int64_t> kept_bytes_ = 0;
  // The xorb that is being filled.
  BufferPool::Buffer buffer_;
  std::vector<xet::Chunk> chunks_;
  std::vector<PackedFile> files_;
  int64_t filled_bytes_ = 0;
};

}  // namespace

std::vector<std::string> send_in_shared_xorbs(XetTransport& transport, std::span<Item* const> items,
                                              Journal& journal, std::atomic<int64_t>& kept_bytes,
                                              const Stop& stop) {
  int64_t bytes = 0;
  for (const Item* item : items) bytes += item->source.stamp.size;
  const std::string name = fmt::format("{} and {}", printable_line(items.front()->source.path_in_repo),
                                       format_count(std::ssize(items) - 1, "other file"));
  for (const XorbWriter::Trust trust : {XorbWriter::Trust::any, XorbWriter::Trust::none}) {
    XorbPacker packer(transport, journal, name, bytes, trust);
    std::vector<std::string> digests;
    TaskGroup::run(stop, [&](TaskGroup& group) {
      for (const Item* item : items) digests.push_back(packer.add(item->source, group));
      packer.close_xorb(group);
    });
    if (packer.register_files(stop)) {
      kept_bytes += packer.kept_bytes();
      return digests;
    }
    journal.forget_xorbs();
  }
  return std::vector<std::string>(items.size());
}

}  // namespace zrun::hub
