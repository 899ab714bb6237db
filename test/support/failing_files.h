#pragma once

#include <atomic>
#include <functional>

#include "core/error.h"
#include "core/file_system.h"

namespace zrun::test {

// The local file system, except that the operations that change it fail while their number is in `failing`.
// A failure that never ends stands for a process that was killed at that point.
class FailingFiles final : public FileSystem {
 public:
  // A full disk still renames and deletes.
  enum class Fault { broken, full };

  explicit FailingFiles(Range failing = {}, Fault fault = Fault::broken) : failing_(failing), fault_(fault) {}

  bool has_failed() const { return operations_ > failing_.begin; }

  std::atomic<int64_t> claimed_free_bytes = gibi;
  // On the writer's thread.
  std::function<void(const Path&)> before_write = [](const Path& /*path*/) {};
  std::function<void(const Path&)> before_sync = [](const Path& /*path*/) {};
  // Whether a write at this offset is reported as done, and never arrives.
  std::function<bool(const Path&, int64_t)> loses_write = [](const Path& /*path*/, int64_t /*offset*/) {
    return false;
  };

  std::unique_ptr<File> open(const Path& path, OpenMode mode) override {
    if (mode != OpenMode::read) count();
    return std::make_unique<FailingFile>(*this, path, local_files().open(path, mode));
  }
  bool exists(const Path& path) override { return local_files().exists(path); }
  std::vector<std::string> list(const Path& folder) override { return local_files().list(folder); }
  std::optional<int64_t> free_bytes(const Path& /*folder*/) override { return claimed_free_bytes; }
  void sync_folder(const Path& /*folder*/) override { count(); }
  void make_folders(const Path& folder) override {
    count();
    local_files().make_folders(folder);
  }
  void rename(const Path& from, const Path& to) override {
    count(false);
    local_files().rename(from, to);
  }
  void remove_all(const Path& path) override {
    count(false);
    local_files().remove_all(path);
  }

 private:
  class FailingFile final : public File {
   public:
    FailingFile(FailingFiles& owner, Path path, std::unique_ptr<File> inner)
        : owner_(owner), path_(std::move(path)), inner_(std::move(inner)) {}
    int64_t size() const override { return inner_->size(); }
    void read_at(int64_t offset, std::span<std::byte> bytes) const override {
      inner_->read_at(offset, bytes);
    }
    void sync() override {
      owner_.before_sync(path_);
      owner_.count();
    }
    void write_at(int64_t offset, std::span<const std::byte> bytes) override {
      owner_.before_write(path_);
      owner_.count();
      if (!owner_.loses_write(path_, offset)) inner_->write_at(offset, bytes);
    }

   private:
    FailingFiles& owner_;
    Path path_;
    std::unique_ptr<File> inner_;
  };

  void count(bool takes_space = true) {
    const int64_t number = operations_++;
    if (number < failing_.begin || number >= failing_.end) return;
    if (fault_ == Fault::broken) throw SystemError("Input/output error");
    if (takes_space) throw SystemError("No space left on device");
  }

  Range failing_;
  Fault fault_;
  std::atomic<int64_t> operations_ = 0;
};

}  // namespace zrun::test
