#pragma once

#include "cli/probe/evidence.h"

namespace zrun {

struct ProbedUpdate {
  bool finite = true;
  double seconds = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  double loss = 0;
  double gradient_norm = 0;
  UpdateEvidence evidence;
  int64_t allocated_bytes = 0;
  int64_t peak_bytes = 0;
};

struct ProbedSize {
  int64_t micro_batch_size = 0;
  int64_t global_batch_size = 0;
  int64_t planned_bytes = 0;
  std::string shortage;               // Why this size does not fit. If set, nothing was measured.
  int64_t steps = 0;                  // The length of the whole run at this size.
  std::vector<ProbedUpdate> updates;  // The first update is a warm-up.
  WeightChange change;

  bool fits() const { return shortage.empty(); }
};

// The results of `zrun probe`: a printed table, and batch_probe.json and capacity.json in output_dir.
class ProbeReport {
 public:
  ProbeReport(const RunSetup& setup, std::string device, PrintLine print)
      : setup_(setup), device_(std::move(device)), print_(std::move(print)) {}

  // Add the sizes in increasing order. Each call rewrites the files, so an interrupted probe keeps its
  // results.
  void add(const ProbedSize& size);

  // Throws if no size fits.
  void conclude(int64_t largest_useful_size) const;

 private:
  void write_files() const;

  const RunSetup& setup_;
  std::string device_;
  PrintLine print_;
  std::vector<ProbedSize> sizes_;
};

}  // namespace zrun
