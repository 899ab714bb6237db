// The processes that train together.
#pragma once

#include <zrun/error.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace zrun {

namespace detail {  // Nothing that names this namespace is public.
struct JobState;
}

struct JobOptions {
  // Receives notes and warnings of one line each, on rank 0, from any thread. It must not call zrun.
  std::function<void(const std::string&)> notify{};
  // How long a collective may wait for a rank that is alive.
  std::chrono::seconds timeout = std::chrono::minutes(30);
};

// This process's place among the ranks that mpirun, srun or torchrun started. Without a launcher it is the
// only one. Ranks on CPUs need MPI; ranks on GPUs do not.
//
// Collectives: every rank makes these calls, in the same order. Making and destroying a Job are collective.
// Once a rank is lost, has aborted or has made other calls than the rest, they throw on all ranks.
//
// MPI: if the program has started it, which must be with MPI_THREAD_MULTIPLE, the Job works on copies of
// MPI_COMM_WORLD and leaves MPI running. Otherwise the Job starts and ends it, which MPI allows only once.
//
// Ownership and threads: a Job outlives all that is made from it. One thread at a time may use any of them.
class Job {
 public:
  explicit Job(const JobOptions& options = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  int rank() const;
  int ranks() const;

  // Collective. Every rank's message, by rank. For small data, such as a loss or a wish to stop.
  std::vector<std::string> exchange(const std::string& message);

  // After a failure of this rank alone: ends the other ranks' waits, with an Error. No process is ended.
  void abort();

  explicit Job(std::unique_ptr<detail::JobState> state);
  detail::JobState& state() const { return *state_; }

 private:
  std::unique_ptr<detail::JobState> state_;
};

}  // namespace zrun
