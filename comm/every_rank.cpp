#include "comm/every_rank.h"

#include "core/host_name.h"

namespace zrun {

std::optional<int> first_to_differ(JobControl& job, const std::string& message) {
  const std::vector<std::string> all = job.exchange(message);
  const auto other =
      std::ranges::find_if(all, [&](const std::string& received) { return received != all.front(); });
  return other == all.end() ? std::nullopt : std::optional(static_cast<int>(other - all.begin()));
}

int64_t largest_of_all_ranks(JobControl& job, int64_t own) {
  int64_t largest = own;
  for (const std::string& other : job.exchange(std::to_string(own))) {
    largest = std::max<int64_t>(largest, std::stoll(other));
  }
  return largest;
}

std::string first_reported_problem(JobControl& job, const std::string& problem) {
  const int rank = job.rank();
  const bool names_rank = !problem.empty() && rank > 0;
  for (std::string& received :
       job.exchange(names_rank ? fmt::format("rank {} on {}: {}", rank, host_name(), problem) : problem)) {
    if (!received.empty()) return std::move(received);
  }
  return {};
}

void on_every_rank(JobControl& job, const std::function<void()>& work) {
  std::string own;  // Empty on success; otherwise the message, followed by the exit status as one byte.
  try {
    work();
  } catch (const std::exception& exception) {
    const Error error = as_error(exception);
    own = error.what() + std::string(1, static_cast<char>(error.status()));
  }
  const std::string failure = first_reported_problem(job, own);
  if (failure.empty()) return;
  throw SharedError(static_cast<ExitStatus>(failure.back()), failure.substr(0, failure.size() - 1));
}

void on_first_rank(JobControl& job, const std::function<void()>& work) {
  on_every_rank(job, [&] {
    if (job.rank() == 0) work();
  });
}

std::string text_from_first_rank(JobControl& job, const std::function<std::string()>& make) {
  std::string text;
  on_first_rank(job, [&] { text = make(); });
  return job.exchange(text).front();
}

}  // namespace zrun
