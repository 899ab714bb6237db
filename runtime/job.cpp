#include "runtime/job.h"

#include <unistd.h>

#include <array>
#include <climits>

namespace zrun {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

void on_every_rank(Communicator& communicator, const std::function<void()>& work) {
  std::string outcome;  // Empty, or the exit status as one byte, the host, a line feed and the message.
  try {
    work();
  } catch (const std::exception& exception) {
    const Error error = as_error(exception);
    outcome = fmt::format("{}{}\n{}", static_cast<char>(error.status()), host_name(), error.what());
  }
  const std::vector<std::string> outcomes = communicator.exchange(outcome);
  const auto failure = std::ranges::find_if_not(outcomes, &std::string::empty);
  if (failure == outcomes.end()) return;

  const size_t host_end = failure->find('\n');
  const auto rank = failure - outcomes.begin();
  const std::string place =
      rank == 0 ? "" : fmt::format("rank {} on {}: ", rank, failure->substr(1, host_end - 1));
  throw SharedError(static_cast<ExitStatus>(failure->front()), place + failure->substr(host_end + 1));
}

void on_first_rank(Communicator& communicator, const std::function<void()>& work) {
  on_every_rank(communicator, [&] {
    if (communicator.rank() == 0) work();
  });
}

}  // namespace zrun
