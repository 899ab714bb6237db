#pragma once

#include <map>
#include <string>

#include "data/finding.h"
#include "data/source.h"

namespace zrun {

// What became of a dataset's rows. It is kept in the token cache, so that every start says the same.
class DatasetReport {
 public:
  struct Tally {
    int64_t count = 0;
    int64_t rows = 0;
    std::string first_row;  // For invalid rows, with the error.
  };

  static DatasetReport parse(std::string_view serialized);
  std::string serialize() const;

  // `origin` is the row's file and place.
  void add(Findings row_findings, const std::string& origin);

  const std::map<Finding, Tally>& tallies() const { return tallies_; }
  int64_t count(Finding::Kind kind) const;  // Under all names.

  int64_t rows_read = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t targets = 0;

 private:
  std::map<Finding, Tally> tallies_;
};

// Whether a row with this finding is dropped.
bool drops_row(const Finding& finding, const DatasetSource& source);

}  // namespace zrun
