#pragma once

#include "checkpoint/adapter_files.h"
#include "checkpoint/resizing.h"

// How training changed the base model under an adapter. A merge must first change it in the same way.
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

// How the frozen linear layers were quantized while an adapter was trained. The adapter has learnt to make up
// for that rounding, so it is merged into the same values.
struct BaseRounding {
  // The model with those layers' weights quantized. Reading one gives the dequantized values.
  WeightFiles apply(const WeightFiles& model, int threads) const;
  // Identifies the rounding in a merge's stamp.
  std::string facts() const;

  DType type = DType::nf4;
  DType loaded_type = DType::bf16;
  std::vector<std::string> skip_patterns;
};

}  // namespace zrun
