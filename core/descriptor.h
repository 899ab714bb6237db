#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <utility>

namespace zrun {

// Owns a POSIX file descriptor, or none if it is negative.
class Descriptor {
 public:
  // Like ::open, but never returns descriptor 0, 1 or 2. If the program was started with one of those closed,
  // its output would otherwise land in the file.
  static Descriptor open(const char* path, int flags, mode_t permissions = 0666) {
    Descriptor opened(::open(path, flags | O_CLOEXEC, permissions));
    if (!opened || opened.get() > STDERR_FILENO) return opened;
    return Descriptor(::fcntl(opened.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  }

  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace zrun
