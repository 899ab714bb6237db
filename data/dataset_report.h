#pragma once

#include <map>
#include <string>

#include "data/finding.h"
#include "data/source.h"

namespace zrun {

// Counts what happened to a dataset's rows. It is stored in the token cache, so a cached start reports the
// same.
class DatasetReport {
 public:
  struct Tally {
    int64_t count = 0;
    int64_t rows = 0;
    std::string first_row;  // Where the first such row is. For an invalid row, this includes the error.
  };

  static DatasetReport parse(std::string_view serialized);
  std::string serialize() const;

  // `origin` is the row's file and line or row number.
  void add(Findings row_findings, const std::string& origin);

  const std::map<Finding, Tally>& tallies() const { return tallies_; }
  int64_t count(Finding::Kind kind) const;  // Summed over all names.

  int64_t rows_read = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;

 private:
  std::map<Finding, Tally> tallies_;
};

// Whether a row with this finding is dropped.
bool drops_row(const Finding& finding, const DatasetSource& source);

// The functions below turn a report into messages, and decide whether the run may train on the dataset.
std::string summarize(const DatasetSource& source, const DatasetReport& report);

// Call this while reading. Throws an InputError once most rows are invalid, so that a wrong file fails early.
void refuse_many_invalid_rows(const DatasetSource& source, const DatasetReport& report);

// Throws an InputError if no sample is left, or if more is dropped than the config allows.
void require_enough_kept(const DatasetSource& source, const DatasetReport& report);

// Explains why no EOS or end-of-turn token would be trained on this dataset. Empty if one is.
std::string explain_missing_stop(const DatasetSource& source, const DatasetReport& report);

}  // namespace zrun
