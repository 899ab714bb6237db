#include "hub_upload/up/buffer_pool.h"

#include <sys/mman.h>

namespace zrun::hub {

BufferPool::~BufferPool() {
  for (std::byte* buffer : spare_) ::munmap(buffer, bytes_each_);
}

BufferPool::Buffer BufferPool::borrow(const Stop& stop) {
  Gate::Pass pass = lent_.enter(stop);
  return {take_spare_or_new(), [this, held = std::move(pass)](std::byte* returned) {
            const std::scoped_lock lock(mutex_);
            spare_.push_back(returned);
          }};
}

std::byte* BufferPool::take_spare_or_new() {
  const std::scoped_lock lock(mutex_);
  if (!spare_.empty()) {
    std::byte* buffer = spare_.back();
    spare_.pop_back();
    return buffer;
  }
  void* memory = ::mmap(nullptr, bytes_each_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  ::madvise(memory, bytes_each_, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

}  // namespace zrun::hub
