#pragma once

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// The result of one check of the self-test.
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
  Findings(ProgressTracker& tracker, Stop stop) : tracker_(tracker), stop_(std::move(stop)) {}

  void add(Finding finding) { all_.push_back(std::move(finding)); }
  // Records a check for which uploads work with either answer.
  void answer(std::string name, bool is_best, std::string if_so, std::string if_not);

  // Runs `work`, and turns its error into a failed finding, so that the other checks still run.
  bool attempt(const std::string& name, const std::function<void()>& work);
  // Like attempt(), and on success records the text that `work` returns.
  bool check(const std::string& name, const std::function<std::string()>& work);

  const std::vector<Finding>& all() const { return all_; }

 private:
  ProgressTracker& tracker_;
  Stop stop_;
  std::vector<Finding> all_;
};

// Random content cannot be deduplicated, so the Hub has to receive all of it.
std::string random_bytes(int64_t size);

// Uploads one file by LFS multipart, and checks the server behaviour that resuming depends on.
void check_multipart(const Destination& destination, Findings& findings, const Stop& stop);

// Checks the Xet store's behaviour that resuming depends on. Returns false if uploads cannot use Xet.
bool check_xet_store(const Destination& destination, Findings& findings, const Stop& stop);

// Checks a Hub's behaviour in a new private repository, which it removes afterwards, even if it is stopped.
// It refuses a repository that already exists.
std::vector<Finding> self_test(const HubSettings& settings, const RepoId& repo_id, const Observer& observer);

}  // namespace zrun::hub
