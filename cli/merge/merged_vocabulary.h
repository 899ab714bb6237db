#pragma once

#include "checkpoint/adapter_files.h"
#include "checkpoint/resizing.h"

namespace zrun {

// The vocabulary size that an adapter was trained with, which a merged model must have.
struct MergedVocabulary {
  // Throws an InputError if the adapter has too few rows for its tokenizer.
  MergedVocabulary(FileSystem& files, const WeightFiles& model, const JsonFields& config,
                   const AdapterFiles& adapter);

  WeightFiles resized(const WeightFiles& model) const;

  int64_t stored_rows = 0;
  std::optional<Resizing> resizing;
  // Only zrun records how new rows started. For other adapters, rows that they lack get the mean.
  bool is_recorded = false;
};

}  // namespace zrun
