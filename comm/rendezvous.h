#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// The value of a variable; empty if it is not set.
using Environment = std::function<std::string(const char*)>;

std::string process_environment(const char* variable);

// This process's place in its job, according to its launcher.
struct Placement {
  std::string launcher;  // Empty without one.
  int rank = 0;
  int ranks = 1;
  bool offers_mpi = false;
  bool knows_ranks = true;  // If false, the launcher tells the number of ranks only to MPI.
};

Placement find_placement(const Environment& environment);

// Returns a warning if a job of this many ranks leaves at least half of its Slurm allocation idle.
std::optional<std::string> describe_idle_allocation(const Environment& environment, int ranks);

// How the ranks of a job find and recognise each other.
struct Rendezvous {
  int rank = 0;
  int ranks = 1;
  // Rank 0 listens on the first port that is free. The others try every port at every one of its addresses.
  std::vector<std::string> addresses;
  std::vector<uint16_t> ports;
  bool loopback_only = false;
  std::string token;  // Never shown or sent.
  std::chrono::milliseconds join_timeout = std::chrono::minutes(5);
};

// Reads only the user's overrides: ZRUN_MASTER_ADDR, ZRUN_MASTER_PORT and ZRUN_JOIN_TIMEOUT.
Rendezvous read_overrides(const Environment& environment);

// Derives a rendezvous from the launcher's variables alone. Throws an InputError if they are insufficient.
Rendezvous plan_rendezvous(const Environment& environment);

// Equal for processes that reach each other over loopback. A host's name is not enough among containers.
std::string network_identity();

// This host's numeric addresses, except loopback.
std::vector<std::string> own_addresses();

// Cryptographically random hexadecimal digits.
std::string random_token();

}  // namespace zrun
