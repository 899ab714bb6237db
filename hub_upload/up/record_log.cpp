#include "hub_upload/up/record_log.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "core/hash.h"

namespace zrun::hub {
namespace {

// A frame is the record's length in 4 bytes, the first 8 bytes of its SHA-256, and the record.
constexpr size_t length_bytes = 4;
constexpr size_t checksum_bytes = 8;
constexpr int64_t frame_head_bytes = length_bytes + checksum_bytes;
constexpr uint32_t max_record_bytes = 64 * mebi;

// A kill loses nothing that was written. This bounds what a power cut loses.
constexpr double sync_interval_s = 5;

std::string checksum_of(std::string_view record) { return sha256(record).substr(0, checksum_bytes); }

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

void make_private_folder(const Path& folder) {
  local_files().make_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) {
    throw SystemError("cannot create the folder {}: {}", folder.string(), last_error());
  }
}

bool RecordLog::try_open(const Path& path, Notify warn) {
  path_ = path;
  warn_ = std::move(warn);
  file_ = Descriptor(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file_) {
    fall_back_to_memory(last_error());
    return true;
  }
  if (::flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) return false;
  ::fchmod(file_.get(), 0600);       // A journal copied from elsewhere may have looser permissions.
  ::futimens(file_.get(), nullptr);  // Journals in use are not pruned.
  writable_ = true;
  const int64_t file_bytes = ::lseek(file_.get(), 0, SEEK_END);
  while (const std::optional<std::string> record = read_record(end_, file_bytes)) {
    end_ += frame_head_bytes + std::ssize(*record);
  }
  return true;
}

std::optional<std::string> RecordLog::read_record(int64_t offset, int64_t end) const {
  const auto read = [&](std::string& bytes, int64_t from) {
    return ::pread(file_.get(), bytes.data(), bytes.size(), from) == std::ssize(bytes);
  };
  std::string head(frame_head_bytes, '\0');
  if (!read(head, offset)) return std::nullopt;
  uint32_t length = 0;
  std::memcpy(&length, head.data(), length_bytes);
  if (length > max_record_bytes || length > end - offset - frame_head_bytes) return std::nullopt;
  std::string record(length, '\0');
  if (!read(record, offset + frame_head_bytes) || !head.ends_with(checksum_of(record))) return std::nullopt;
  return record;
}

void RecordLog::for_each(const std::function<void(const std::string&)>& visit) {
  std::unique_lock lock(mutex_);
  const int64_t end = end_;
  const size_t count_in_memory = in_memory_.size();
  lock.unlock();
  for (int64_t offset = 0; offset < end;) {
    const std::optional<std::string> record = read_record(offset, end);
    if (!record) {
      throw Error(ExitStatus::try_again,
                  fmt::format("the journal {} was damaged while in use", path_.string()));
    }
    offset += frame_head_bytes + std::ssize(*record);
    visit(*record);
  }
  for (size_t index = 0; index < count_in_memory; ++index) {
    lock.lock();
    const std::string record = in_memory_[index];
    lock.unlock();
    visit(record);
  }
}

void RecordLog::append(const std::string& record) {
  const auto length = static_cast<uint32_t>(record.size());
  const std::string frame =
      std::string(reinterpret_cast<const char*>(&length), length_bytes) + checksum_of(record) + record;
  const std::scoped_lock lock(mutex_);
  if (writable_ && !write_frame(frame)) fall_back_to_memory(last_error());
  if (!writable_) in_memory_.push_back(record);
}

bool RecordLog::write_frame(const std::string& frame) {
  // Valid records may follow a damaged one, and must not reappear after the new records.
  if (!std::exchange(tail_dropped_, true) && ::ftruncate(file_.get(), end_) != 0) return false;
  for (size_t written = 0; written < frame.size();) {
    const ssize_t count = ::pwrite(file_.get(), frame.data() + written, frame.size() - written,
                                   end_ + static_cast<int64_t>(written));
    if (count < 0 && errno != EINTR) return false;
    written += std::max<ssize_t>(count, 0);
  }
  end_ += std::ssize(frame);
  if (now_s() - synced_s_ > sync_interval_s) {
    ::fdatasync(file_.get());
    synced_s_ = now_s();
  }
  return true;
}

void RecordLog::clear() {
  const std::scoped_lock lock(mutex_);
  end_ = 0;
  tail_dropped_ = false;
  in_memory_.clear();
}

void RecordLog::fall_back_to_memory(const std::string& cause) {
  writable_ = false;
  warn_(fmt::format("cannot write in {}: {}", path_.parent_path().string(), cause));
}

}  // namespace zrun::hub
