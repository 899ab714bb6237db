#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "hub_upload/net/tasks.h"

namespace zrun::hub {

// Lends at most `count` buffers of one size, so waiting for one bounds memory. They are used again, because
// the kernel would clear each new one page by page.
class BufferPool {
 public:
  using Buffer = std::shared_ptr<std::byte>;

  BufferPool(int count, int64_t bytes_each) : lent_(count), bytes_each_(bytes_each) {}
  ~BufferPool();

  Buffer borrow(const Stop& stop);

 private:
  std::byte* take_spare_or_new();

  Gate lent_;
  int64_t bytes_each_;
  std::mutex mutex_;
  std::vector<std::byte*> spare_;
};

}  // namespace zrun::hub
