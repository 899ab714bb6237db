#pragma once

#include "runtime/api/state.h"
#include "test/support/ranks.h"

namespace zrun::test {

// As on_ranks, for work(Job&).
template <class Work>
auto on_jobs(int ranks, const Work& work) {
  std::vector<std::unique_ptr<Job>> jobs;
  for (std::unique_ptr<Communicator>& communicator : make_thread_communicators(ranks)) {
    jobs.push_back(std::make_unique<Job>(std::make_unique<detail::JobState>(
        JobOptions().timeout, [](const Message& /*message*/) {}, std::move(communicator))));
  }
  return on_ranks(ranks, [&](const Communicator& thread) {
    try {
      return work(*jobs[thread.rank()]);
    } catch (...) {
      jobs[thread.rank()]->abort();
      throw;
    }
  });
}

}  // namespace zrun::test
