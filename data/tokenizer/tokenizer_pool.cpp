#include "data/tokenizer/tokenizer_pool.h"

#include <atomic>
#include <mutex>
#include <thread>

namespace zrun {

TokenizerPool::TokenizerPool(const Tokenizer& tokenizer, int threads)
    : tokenizers_(std::max(threads, 1), tokenizer) {}

void TokenizerPool::for_each(size_t count, const std::function<void(Tokenizer&, size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::mutex failure_mutex;
  size_t failed_index = count;
  std::exception_ptr failure;
  const auto take_turns = [&](Tokenizer& tokenizer) {
    for (size_t index = next++; index < count; index = next++) {
      try {
        work(tokenizer, index);
      } catch (...) {
        next = count;  // Every lower index has been handed out already.
        const std::scoped_lock lock(failure_mutex);
        if (index > failed_index) return;
        failed_index = index;
        failure = std::current_exception();
      }
    }
  };

  std::vector<std::jthread> helpers;
  for (size_t thread = 1; thread < std::min(size(), count); ++thread) {
    try {
      helpers.emplace_back(take_turns, std::ref(tokenizers_[thread]));
    } catch (const std::system_error&) {
      break;  // At the system's limit on threads, fewer do the same work.
    }
  }
  take_turns(front());
  helpers.clear();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace zrun
