#pragma once

#include <future>

#include "comm/communicator.h"

namespace zrun::test {

// Runs work(Communicator&) on a thread for each rank, and returns the results by rank. Catch2's assertions
// belong outside, on the test's own thread.
template <class Work>
auto on_ranks(int ranks, const Work& work) {
  using Result = std::invoke_result_t<Work, Communicator&>;
  const auto communicators = make_thread_communicators(ranks);
  std::vector<std::future<Result>> futures;
  futures.reserve(ranks);
  for (const auto& communicator : communicators) {
    futures.push_back(std::async(std::launch::async, [&work, &communicator] {
      try {
        return work(*communicator);
      } catch (...) {
        communicator->abort(1);
        throw;
      }
    }));
  }
  std::vector<Result> results;
  results.reserve(ranks);
  for (auto& future : futures) results.push_back(future.get());
  return results;
}

}  // namespace zrun::test
