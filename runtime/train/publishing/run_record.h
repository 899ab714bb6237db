#pragma once

#include <optional>
#include <set>
#include <string>

namespace zrun {

constexpr std::string_view run_record_name = "zrun-run.json";

// Says which run a repository holds, and which files are that run's. It is uploaded with each result.
struct RunRecord {
  // Nothing if it is damaged, or from a later release.
  static std::optional<RunRecord> parse(std::string_view text);
  std::string text() const;

  std::string run_id;
  std::set<int64_t> checkpoint_steps;
  int64_t model_step = 0;             // 0 while the top holds no model of this run.
  std::set<std::string> model_files;  // Those at the top that this run's next model replaces.
  std::set<std::string> superseded;   // SHA-256s of large files whose storage may still have to be freed.
};

}  // namespace zrun
