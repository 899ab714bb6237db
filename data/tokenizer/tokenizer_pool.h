#pragma once

#include <functional>
#include <vector>

#include "core/parallel.h"
#include "data/tokenizer/tokenizer.h"

namespace zrun {

// A copy of a tokenizer for each of several threads.
class TokenizerPool {
 public:
  TokenizerPool(const Tokenizer& tokenizer, int threads) : tokenizers_(std::max(threads, 1), tokenizer) {}

  size_t size() const { return tokenizers_.size(); }
  Tokenizer& front() { return tokenizers_.front(); }

  // Calls work(a thread's tokenizer, index) for each index below `count`, on the caller's thread and others
  // that last for this call. If any throw, it may skip later indices, and rethrows the error of the lowest,
  // so that the error does not depend on timing.
  void for_each(size_t count, const std::function<void(Tokenizer&, size_t)>& work) {
    parallel_for(count, size(), [&](size_t index, size_t thread) { work(tokenizers_[thread], index); });
  }

 private:
  std::vector<Tokenizer> tokenizers_;
};

}  // namespace zrun
