#include "hub_upload/up/source_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <csignal>

#include "core/descriptor.h"
#include "core/text.h"

namespace zrun::hub {
namespace {

constexpr int64_t ns_per_s = 1'000'000'000;

int64_t in_ns(const timespec& time) { return time.tv_sec * ns_per_s + time.tv_nsec; }

// A write in the same tick of the file system's clock would leave the stamp as it is.
double clock_tick_s(const Stamp& stamp) { return stamp.changed_ns % ns_per_s == 0 ? 2 : 0.02; }

// A write through a memory map changes the stamp only if it dirties a clean page, so this flushes the pages.
// Flushing waits for the disk, so it is skipped if a lease shows that nobody has the file open for writing.
void flush_mapped_writes(const Path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  // A writer that opens the file during the lease raises a signal. SIGURG is ignored by default.
  const bool has_no_writer =
      ::fcntl(file.get(), F_SETSIG, SIGURG) == 0 && ::fcntl(file.get(), F_SETLEASE, F_RDLCK) == 0;
  if (!has_no_writer) ::fdatasync(file.get());
}

class OpenedSource final : public ReadOnlyFile {
 public:
  explicit OpenedSource(const SourceFile& source)
      : source_(source),
        file_(source.text == nullptr ? local_files().open(source.path, OpenMode::read) : nullptr) {}

  int64_t size() const override { return source_.stamp.size; }

  void read_at(int64_t offset, std::span<std::byte> bytes) const override {
    if (!file_) {
      std::ranges::copy(bytes_of(*source_.text).subspan(offset, bytes.size()), bytes.begin());
      return;
    }
    try {
      file_->read_at(offset, bytes);
    } catch (const Error&) {
      source_.require_unchanged();
      throw;
    }
  }

 private:
  const SourceFile& source_;
  std::unique_ptr<File> file_;  // Null for a text in memory.
};

}  // namespace

void CheckedReader::read_at(int64_t offset, std::span<std::byte> bytes) const {
  opened_.read_at(offset, bytes);
  if (!source_.digests || bytes.empty()) return;
  const std::vector<KnownDigests::Piece>& pieces = source_.digests->pieces;
  if (offset == range_.begin) {
    const auto first = static_cast<size_t>(
        std::ranges::upper_bound(pieces, offset, {}, &KnownDigests::Piece::end) - pieces.begin());
    cursor_ = Cursor{.piece = first, .offset = start_of(first)};
    hash_from_disk(*cursor_, offset);
  }
  if (!cursor_ || cursor_->offset != offset) return expect(false, "a range to be read from front to back");
  Cursor& cursor = *cursor_;
  take(cursor, bytes);
  if (cursor.offset == range_.end && cursor.offset > start_of(cursor.piece)) {
    hash_from_disk(cursor, pieces[cursor.piece].end);
  }
}

int64_t CheckedReader::start_of(size_t piece) const {
  return piece == 0 ? 0 : source_.digests->pieces[piece - 1].end;
}

void CheckedReader::take(Cursor& cursor, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const KnownDigests::Piece& piece = source_.digests->pieces.at(cursor.piece);
    const int64_t count = std::min(std::ssize(bytes), piece.end - cursor.offset);
    cursor.hash.update(bytes.first(count));
    cursor.offset += count;
    bytes = bytes.subspan(count);
    if (cursor.offset < piece.end) return;
    if (std::exchange(cursor.hash, {}).finish() != piece.sha256) {
      throw DamagedFile(source_.path,
                        fmt::format("is damaged between bytes {} and {}",
                                    format_count(start_of(cursor.piece)), format_count(piece.end)));
    }
    ++cursor.piece;
  }
}

// Hashes the bytes that share a piece with the range but lie outside it.
void CheckedReader::hash_from_disk(Cursor& cursor, int64_t end) const {
  constexpr int64_t block_bytes = 256 * kibi;
  std::vector<std::byte> buffer(std::min(end - cursor.offset, block_bytes));
  for_each_chunk({cursor.offset, end}, block_bytes, [&](Range block) {
    const std::span bytes = std::span(buffer).first(block.size());
    opened_.read_at(block.begin, bytes);
    take(cursor, bytes);
  });
}

Stamp stamp_of(const Path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) {
    throw InputError("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  }
  return {status.st_size, status.st_ino, in_ns(status.st_mtim), in_ns(status.st_ctim)};
}

double time_until_quiet_s(const Stamp& stamp, double quiet_s) {
  const std::chrono::duration<double> age =
      std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(stamp.changed_ns);
  return std::clamp(quiet_s - age.count(), 0.0, quiet_s);
}

FileChanged::FileChanged(const Path& path)
    : Error(ExitStatus::try_again, fmt::format("{} changed while it was being sent", path.string())) {}

void SourceFile::require_unchanged() const {
  if (has_changed()) throw FileChanged(path);
}

std::unique_ptr<File> SourceFile::open(const Stop& stop) const {
  if (text != nullptr) return std::make_unique<OpenedSource>(*this);
  if (digests != nullptr && digests->size() != stamp.size) {
    throw DamagedFile(path, fmt::format("has {} bytes, but was written with {}", format_count(stamp.size),
                                        format_count(digests->size())));
  }
  sleep_for(time_until_quiet_s(stamp, clock_tick_s(stamp)), stop);
  flush_mapped_writes(path);
  return std::make_unique<OpenedSource>(*this);
}

std::string SourceFile::read_start(int64_t max_bytes, const Stop& stop) const {
  const int64_t count = std::min(stamp.size, max_bytes);
  std::string bytes = CheckedReader(*this, *open(stop), {0, count}).read_string(0, count);
  require_unchanged();
  return bytes;
}

HttpBody SourceFile::body(const File& opened, Range range) const {
  const auto reader = std::make_shared<CheckedReader>(*this, opened, range);
  return {range.size(), [this, reader, range](int64_t offset, std::span<std::byte> bytes) {
            reader->read_at(range.begin + offset, bytes);
            if (offset + std::ssize(bytes) == range.size()) require_unchanged();
          }};
}

}  // namespace zrun::hub
