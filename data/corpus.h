#pragma once

#include <functional>
#include <vector>

#include "data/source.h"
#include "data/token_cache.h"
#include "data/tokenizer/token_changes.h"

namespace zrun {

// Increment this whenever the same files and options would produce different samples than before.
constexpr int data_rules = 2;

struct CorpusOptions {
  std::vector<DatasetSource> sources;
  RowLimits limits;
  Path model_folder;
  Path cache_folder;
  int threads = 1;
  TokenChanges token_changes;
};

// The samples of all datasets, in file order.
class Corpus {
 public:
  // Receives the fraction of a dataset that has been read.
  using ReadProgress = std::function<void(double)>;

  // Opens each dataset's token cache, and builds it first if necessary. If several processes need a cache,
  // only one builds it. Throws an InputError if more data would be dropped than the config allows.
  Corpus(const CorpusOptions& options, const ReadProgress& progress);

  // Adds the other corpus's samples after these. The two share its open files.
  void append(const Corpus& other);

  int64_t size() const { return ends_.back(); }
  CachedSample sample(int64_t index) const;
  // Reads only the cache's index, not the tokens.
  TokenCounts counts(int64_t index) const;
  std::string sha256() const;

  // A line for each dataset: what was kept and what was dropped.
  const std::vector<std::string>& summaries() const { return summaries_; }

  // Explains why no EOS or end-of-turn token would be trained, so that the model would never stop. Empty if
  // one is.
  const std::string& missing_stop_token() const { return missing_stop_token_; }

 private:
  std::pair<const TokenCache&, int64_t> locate(int64_t index) const;

  std::vector<TokenCache> caches_;
  std::vector<int64_t> ends_;
  std::vector<std::string> summaries_;
  std::string missing_stop_token_;
};

}  // namespace zrun
