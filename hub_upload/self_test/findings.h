#pragma once

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// One thing that the self-test has learnt of a Hub.
struct Finding {
  enum class Verdict {
    ok,
    note,  // Uploads work, but cost more than they could.
    failed,
  };

  std::string name;
  Verdict verdict = Verdict::ok;
  std::string text;
};

class Findings {
 public:
  Findings(ProgressBoard& board, Stop stop) : board_(board), stop_(std::move(stop)) {}

  void add(Finding finding) { all_.push_back(std::move(finding)); }
  // For a question to which uploads survive either answer.
  void answer(std::string name, bool is_best, std::string if_so, std::string if_not);

  // Runs `work`, and turns its error into a failed finding, so that the other checks still run.
  bool attempt(const std::string& name, const std::function<void()>& work);
  // The same, with the text that `work` returns as the finding otherwise.
  bool check(const std::string& name, const std::function<std::string()>& work);

  const std::vector<Finding>& all() const { return all_; }

 private:
  ProgressBoard& board_;
  Stop stop_;
  std::vector<Finding> all_;
};

// Bytes that no Hub has seen, so that its deduplication cannot answer for them.
std::string fresh_noise(int64_t size);

}  // namespace zrun::hub
