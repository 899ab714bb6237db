#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "comm/job_control.h"

namespace zrun {

// Collective. Runs `work`, which must make no collective call, on every rank. If it fails on any rank, all
// ranks throw the lowest failing rank's error as a SharedError.
void on_every_rank(JobControl& job, const std::function<void()>& work);

// Like on_every_rank, and returns this rank's result of `make`.
template <class Make>
auto make_on_every_rank(JobControl& job, const Make& make) {
  std::unique_ptr<decltype(make())> made;
  on_every_rank(job, [&] { made = std::make_unique<decltype(make())>(make()); });
  return std::move(*made);
}

// Like on_every_rank, but only rank 0 runs `work` while the other ranks wait.
void on_first_rank(JobControl& job, const std::function<void()>& work);

// Like on_first_rank, and returns rank 0's text on every rank.
std::string text_from_first_rank(JobControl& job, const std::function<std::string()>& make);

// Collective. Returns the lowest rank whose message differs from rank 0's, if there is one.
std::optional<int> first_to_differ(JobControl& job, const std::string& message);

// Collective. Returns the first non-empty `problem`, prefixed with its rank and host unless that is rank 0.
std::string first_reported_problem(JobControl& job, const std::string& problem);

// Collective.
int64_t largest_of_all_ranks(JobControl& job, int64_t own);

}  // namespace zrun
