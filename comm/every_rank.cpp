#include "comm/every_rank.h"

#include "core/host_name.h"

namespace zrun {

std::optional<int> first_to_differ(Communicator& communicator, const std::string& message) {
  const std::vector<std::string> all = communicator.exchange(message);
  const auto other = std::ranges::find_if(all, [&](const std::string& said) { return said != all.front(); });
  return other == all.end() ? std::nullopt : std::optional(static_cast<int>(other - all.begin()));
}

int64_t largest_of_all_ranks(Communicator& communicator, int64_t own) {
  int64_t largest = own;
  for (const std::string& other : communicator.exchange(std::to_string(own))) {
    largest = std::max<int64_t>(largest, std::stoll(other));
  }
  return largest;
}

std::string first_complaint(Communicator& communicator, const std::string& complaint) {
  const int rank = communicator.rank();
  const bool placed = !complaint.empty() && rank > 0;
  for (std::string& said : communicator.exchange(
           placed ? fmt::format("rank {} on {}: {}", rank, host_name(), complaint) : complaint)) {
    if (!said.empty()) return std::move(said);
  }
  return {};
}

void on_every_rank(Communicator& communicator, const std::function<void()>& work) {
  std::string own;  // Empty, or the message and then the exit status as one byte.
  try {
    work();
  } catch (const std::exception& exception) {
    const Error error = as_error(exception);
    own = error.what() + std::string(1, static_cast<char>(error.status()));
  }
  const std::string failure = first_complaint(communicator, own);
  if (failure.empty()) return;
  throw SharedError(static_cast<ExitStatus>(failure.back()), failure.substr(0, failure.size() - 1));
}

void on_first_rank(Communicator& communicator, const std::function<void()>& work) {
  on_every_rank(communicator, [&] {
    if (communicator.rank() == 0) work();
  });
}

std::string text_from_first_rank(Communicator& communicator, const std::function<std::string()>& make) {
  std::string text;
  on_first_rank(communicator, [&] { text = make(); });
  return communicator.exchange(text).front();
}

}  // namespace zrun
