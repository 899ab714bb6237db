#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/tensor.h"

namespace zrun::cpu {

// Keeps oneDNN on the calling thread, and flushes subnormals, which are many times slower on some processors.
void prepare_compute_thread();

// Runs the tasks of one operation on several threads. Its threads sleep when idle, and the caller never waits
// for one that has taken no task; OpenMP's and Highway's pools spin, which starves ranks that share cores.
class Workers {
 public:
  Workers(int threads, bool native_bf16);
  ~Workers();
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  bool native_bf16() const { return native_bf16_; }

  // Calls task(index) for every index below `count`, then throws the first failure, if any.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run(count, std::cref(task));
  }

  // Calls task(Range) on consecutive parts of [0, count).
  template <class Task>
  void for_ranges(int64_t count, int64_t size, const Task& task) {
    for_each(ceil_div(count, size),
             [&](int64_t index) { task(Range{index * size, std::min((index + 1) * size, count)}); });
  }

  template <class Task>
  void for_rows(const Tensor& tensor, const Task& task) {
    for_ranges(tensor.rows, ceil_div(elements_per_task, std::max<int64_t>(tensor.columns, 1)), task);
  }

  static constexpr int64_t elements_per_task = 32 * kibi;
  // For sums down columns, which one thread must see in order.
  static constexpr int64_t columns_per_task = 256;

 private:
  void run(int64_t count, const std::function<void(int64_t)>& task);
  void take_tasks(std::unique_lock<std::mutex>& lock);
  void help();
  void stop();

  bool native_bf16_;
  std::mutex mutex_;  // Guards everything down to threads_.
  std::condition_variable has_tasks_;
  std::condition_variable all_finished_;
  const std::function<void(int64_t)>* task_ = nullptr;
  int64_t count_ = 0;
  int64_t started_ = 0;
  int64_t finished_ = 0;
  std::exception_ptr failure_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

// One of the calling thread's few reusable fp32 tiles, valid until that slot is asked for again.
// Tiles are bounded by the kernels' block sizes, whatever the model's size.
Tensor scratch_tile(size_t slot, int64_t rows, int64_t columns);

}  // namespace zrun::cpu
