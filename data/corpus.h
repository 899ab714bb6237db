#pragma once

#include <functional>
#include <vector>

#include "data/source.h"
#include "data/token_cache.h"

namespace zrun {

// Raise this when the same files and options would give other samples than before.
constexpr int data_rules = 2;

struct CorpusOptions {
  std::vector<DatasetSource> sources;
  RowLimits limits;
  Path model_folder;
  Path cache_folder;
  int threads = 1;
  std::string end_token;  // If it is not the tokenizer's own.
};

// The samples of all datasets, in file order.
class Corpus {
 public:
  // Is told the share of a dataset that has been read.
  using ReadProgress = std::function<void(double)>;

  // Opens each dataset's cache, making it first if need be. Of several processes that need one, only one
  // makes it. Throws an InputError if a dataset loses more than its config allows.
  Corpus(const CorpusOptions& options, const ReadProgress& progress);

  int64_t size() const { return ends_.back(); }
  CachedSample sample(int64_t row) const;
  // Reads an index alone.
  TokenCounts counts(int64_t row) const;
  std::string sha256() const;

  // A line for each dataset: what was kept and what was dropped.
  const std::vector<std::string>& summaries() const { return summaries_; }

  // Why a model that is trained on this would not learn to stop. Empty if it would.
  const std::string& missing_terminator() const { return missing_terminator_; }

 private:
  std::pair<const TokenCache&, int64_t> locate(int64_t row) const;

  std::vector<TokenCache> caches_;
  std::vector<int64_t> ends_;
  std::vector<std::string> summaries_;
  std::string missing_terminator_;
};

}  // namespace zrun
