#include "data/tokenizer/tokenizer_pool.h"

#include "core/parallel.h"

namespace zrun {

TokenizerPool::TokenizerPool(const Tokenizer& tokenizer, int threads)
    : tokenizers_(std::max(threads, 1), tokenizer) {}

void TokenizerPool::for_each(size_t count, const std::function<void(Tokenizer&, size_t)>& work) {
  parallel_for(count, size(), [&](size_t index, size_t thread) { work(tokenizers_[thread], index); });
}

}  // namespace zrun
