#include "core/folder_claim.h"

#include <sys/stat.h>

#include <fstream>
#include <future>
#include <random>
#include <sstream>
#include <thread>

#include "core/error.h"
#include "core/file_lock.h"

namespace zrun {
namespace {

using namespace std::chrono_literals;

int64_t unix_milliseconds() { return std::chrono::system_clock::now().time_since_epoch() / 1ms; }

[[noreturn]] void fail_on_claim(const Path& path) {
  throw SystemError("cannot use {}: {}", path.string(), std::generic_category().message(errno));
}

// A claim's file is one line: the version, the holder's token, its lock, and the time of its last heartbeat.
struct ClaimRecord {
  std::string token;
  std::string lock;
  int64_t milliseconds = 0;

  bool operator==(const ClaimRecord&) const = default;
};

// The file is opened anew each time, which makes NFS and FUSE drop what they have cached of it.
std::optional<ClaimRecord> read_claim(const Path& path) {
  const Descriptor file = Descriptor::open(path.c_str(), O_RDONLY | O_NONBLOCK);
  std::string text(256, '\0');
  if (!file || ::pread(file.get(), text.data(), text.size(), 0) < 0) {
    if (errno == ENOENT || errno == ENOTDIR || errno == ESTALE) return std::nullopt;
    fail_on_claim(path);
  }
  ClaimRecord record;
  int version = 0;
  std::istringstream(text) >> version >> record.token >> record.lock >> record.milliseconds;
  return record;
}

// Equal for two processes only if the same kernel has given both the lock of one file.
std::string describe_lock(const FileLock& lock) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const std::string identity = lock.identity();
  return boot.empty() || identity.empty() ? "-" : boot + ":" + identity;
}

bool has_live_holder(const Path& path, const std::string& own_lock, const ClaimOptions& options) {
  const std::optional<ClaimRecord> first = read_claim(path);
  if (!first || (own_lock != "-" && first->lock == own_lock)) return false;
  // A heartbeat that is an hour old is stale whatever the clock skew between hosts.
  if (first->milliseconds > 0 && unix_milliseconds() - first->milliseconds > 1h / 1ms) return false;
  const auto start = std::chrono::steady_clock::now();
  Notify notify = options.notify;
  while (std::chrono::steady_clock::now() - start < options.lease) {
    if (notify && std::chrono::steady_clock::now() - start > 2 * options.heartbeat) {
      std::exchange(notify,
                    {})(fmt::format("waiting up to {} s to be sure that the job that last used {} has ended",
                                    options.lease / 1s, path.parent_path().string()));
    }
    std::this_thread::sleep_for(options.heartbeat / 10);
    const std::optional<ClaimRecord> now = read_claim(path);
    if (now != first) return now.has_value();
  }
  return false;
}

bool is_mount_point(const Path& folder) {
  constexpr uint64_t mount_root = 0x2000;  // STATX_ATTR_MOUNT_ROOT, which older headers lack.
  struct statx status{};
  return ::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 && (status.stx_attributes & mount_root) != 0;
}

}  // namespace

class FolderClaim::Lease {
 public:
  static std::unique_ptr<Lease> try_for(const Path& folder, const ClaimOptions& options) {
    std::optional<FileLock> lock = FileLock::try_for(folder / (options.stem + "-lock"));
    if (!lock) return nullptr;
    const Path path = folder / (options.stem + "-claim");
    for (const bool may_take_over : {true, false}) {
      if (Descriptor file = Descriptor::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL)) {
        return std::make_unique<Lease>(std::move(*lock), path, std::move(file), options.heartbeat);
      }
      if (errno != EEXIST) fail_on_claim(path);
      if (!may_take_over || has_live_holder(path, describe_lock(*lock), options)) break;
      if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_on_claim(path);
    }
    return nullptr;
  }

  Lease(FileLock lock, Path path, Descriptor file, std::chrono::milliseconds heartbeat)
      : lock_(std::move(lock)), path_(std::move(path)), file_(std::move(file)) {
    if (!beat()) {
      const int cause = errno;
      ::unlink(path_.c_str());
      errno = cause;
      fail_on_claim(path_);
    }
    heart_ = std::thread([this, heartbeat, ended = end_.get_future()] {
      while (ended.wait_for(heartbeat) == std::future_status::timeout) beat();
    });
  }

  ~Lease() {
    end_.set_value();
    heart_.join();
    file_ = Descriptor();
    try {
      if (is_held()) ::unlink(path_.c_str());
    } catch (const Error&) {
      return;  // The next job finds the claim abandoned.
    }
  }

  bool is_held() const { return read_claim(path_).value_or(ClaimRecord{}).token == token_; }

 private:
  // The line has a fixed length, so a heartbeat needs no new disk space and a cached file size stays valid.
  bool beat() const {
    const std::string line = fmt::format("1 {} {} {:015}\n", token_, lock_description_, unix_milliseconds());
    return ::pwrite(file_.get(), line.data(), line.size(), 0) == std::ssize(line) &&
           (::fdatasync(file_.get()) == 0 || errno == EINVAL);
  }

  FileLock lock_;
  Path path_;
  Descriptor file_;
  std::string token_ = fmt::format("{:08x}{:08x}", std::random_device()(), std::random_device()());
  std::string lock_description_ = describe_lock(lock_);
  std::promise<void> end_;
  std::thread heart_;
};

FolderClaim::FolderClaim(Path folder, ClaimOptions options)
    : folder_(std::move(folder)), options_(std::move(options)) {}

FolderClaim::~FolderClaim() {
  // A forked child shares the descriptor, and would keep the lock.
  struct flock all{.l_type = F_UNLCK};
  if (parent_) ::fcntl(parent_.get(), F_OFD_SETLK, &all);
}

std::unique_ptr<FolderClaim> FolderClaim::try_for(const Path& folder, const ClaimOptions& options) {
  std::unique_ptr<FolderClaim> claim(new FolderClaim(folder, options));
  return claim->reserve_name() && claim->renew() ? std::move(claim) : nullptr;
}

bool FolderClaim::is_taken(const Path& folder, const ClaimOptions& options) {
  return local_files().exists(folder / (options.stem + "-claim")) && try_for(folder, options) == nullptr;
}

bool FolderClaim::is_own_file(std::string_view name, std::string_view stem) {
  return name.starts_with(stem) &&
         (name.substr(stem.size()) == "-lock" || name.substr(stem.size()) == "-claim");
}

bool FolderClaim::is_held() const { return lease_ && lease_->is_held(); }

bool FolderClaim::renew() {
  lease_.reset();
  lease_ = Lease::try_for(folder_, options_);
  return lease_ != nullptr;
}

// Lock files move with the folder, so this host also locks the folder's name, as one byte of its parent.
// Mount points are exempt: they cannot move, and the same name may be a different folder in each container.
bool FolderClaim::reserve_name() {
  std::error_code missing;
  const Path place = std::filesystem::canonical(folder_, missing);
  if (is_mount_point(place)) return true;
  parent_ = Descriptor::open(place.parent_path().c_str(), O_RDONLY | O_DIRECTORY);
  const size_t byte = std::hash<std::string>()(place.filename() / options_.stem) >> 2;
  // A directory only supports read locks, so take one and then ask whether another process also has one.
  struct flock range{
      .l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(byte), .l_len = 1};
  if (!parent_ || ::fcntl(parent_.get(), F_OFD_SETLK, &range) != 0) return true;
  range.l_type = F_WRLCK;
  return ::fcntl(parent_.get(), F_OFD_GETLK, &range) != 0 || range.l_type == F_UNLCK;
}

}  // namespace zrun
