#pragma once

#include "core/numbers.h"

namespace zrun {

// Where `index` goes under a random permutation of [0, size), without storing the permutation.
int64_t permute(int64_t index, int64_t size, uint64_t key);

// Which rows of a corpus validate, and the order of the others in each epoch.
class SampleOrder {
 public:
  // `validation_size` is a share of the rows if it is below 1, and otherwise a number of rows.
  SampleOrder(int64_t rows, double validation_size, uint64_t seed, bool shuffle);

  int64_t training_rows() const { return rows_ - validation_rows_; }
  int64_t validation_rows() const { return validation_rows_; }

  int64_t training_row(int64_t epoch, int64_t position) const;
  int64_t validation_row(int64_t position) const { return split_row(training_rows() + position); }

 private:
  int64_t split_row(int64_t position) const;

  int64_t rows_;
  int64_t validation_rows_;
  uint64_t seed_;
  bool shuffle_;
};

}  // namespace zrun
