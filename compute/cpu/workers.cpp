#include "compute/cpu/workers.h"

#include <hwy/aligned_allocator.h>
#include <omp.h>

#include <array>
#include <utility>

#ifdef __SSE2__
#include <pmmintrin.h>
#endif

namespace zrun::cpu {

void prepare_compute_thread() {
  omp_set_num_threads(1);
#ifdef __SSE2__
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#endif
}

Workers::Workers(int threads, bool native_bf16) : native_bf16_(native_bf16) {
  try {
    for (int i = 1; i < threads; ++i) threads_.emplace_back([this] { help(); });
  } catch (const std::system_error& error) {
    stop();
    throw SystemError("cannot start {} threads: {}; lower 'threads'", threads, error.what());
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  has_tasks_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::run(int64_t count, const std::function<void(int64_t)>& task) {
  if (threads_.empty() || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  started_ = finished_ = 0;
  for (int64_t i = 0; i < std::min(count - 1, std::ssize(threads_)); ++i) has_tasks_.notify_one();
  take_tasks(lock);
  all_finished_.wait(lock, [this] { return finished_ == count_; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Workers::take_tasks(std::unique_lock<std::mutex>& lock) {
  while (started_ < count_) {
    const int64_t index = started_++;
    const auto& task = *task_;
    std::exception_ptr failure;
    lock.unlock();
    try {
      task(index);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (!failure_) failure_ = failure;
    if (++finished_ == count_) all_finished_.notify_one();
  }
}

void Workers::help() {
  prepare_compute_thread();
  std::unique_lock lock(mutex_);
  while (!closing_) {
    take_tasks(lock);
    has_tasks_.wait(lock, [this] { return closing_ || started_ < count_; });
  }
}

Tensor scratch_tile(size_t slot, int64_t rows, int64_t columns) {
  thread_local std::array<hwy::AlignedVector<float>, 8> tiles;
  auto& tile = tiles.at(slot);
  if (std::ssize(tile) < rows * columns) tile.resize(rows * columns);
  return Tensor::matrix(tile.data(), DType::f32, rows, columns);
}

}  // namespace zrun::cpu
