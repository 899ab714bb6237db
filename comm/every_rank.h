#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "comm/communicator.h"
#include "comm/job_failure.h"

namespace zrun {

// Runs `work`, which must make no collective call, on every rank. If it fails anywhere, all ranks throw
// the failure of the lowest rank as a SharedError.
void on_every_rank(Communicator& communicator, const std::function<void()>& work);

// The same, returning what `make` gives on this rank.
template <class Make>
auto make_on_every_rank(Communicator& communicator, const Make& make) {
  std::unique_ptr<decltype(make())> made;
  on_every_rank(communicator, [&] { made = std::make_unique<decltype(make())>(make()); });
  return std::move(*made);
}

// The same, but only rank 0 works while the others wait.
void on_first_rank(Communicator& communicator, const std::function<void()>& work);

// The same, and every rank gets the text that `make` gives there.
std::string text_from_first_rank(Communicator& communicator, const std::function<std::string()>& make);

// Collective. The lowest rank whose message is not rank 0's, if there is one.
std::optional<int> first_to_differ(Communicator& communicator, const std::string& message);

// Collective. The lowest rank's `complaint` that is not empty, which names that rank unless it is rank 0.
std::string first_complaint(Communicator& communicator, const std::string& complaint);

// Collective.
int64_t largest_of_all_ranks(Communicator& communicator, int64_t own);

}  // namespace zrun
