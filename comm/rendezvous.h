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
  bool knows_ranks = true;  // If not, the launcher tells their number only to MPI.
};

Placement find_placement(const Environment& environment);

// What to say if a job of this many ranks leaves half of its Slurm allocation idle, or more.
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
  // How long the ranks may take to join.
  std::chrono::milliseconds patience = std::chrono::minutes(5);
};

// Only what the user has set: ZRUN_MASTER_ADDR, ZRUN_MASTER_PORT and ZRUN_JOIN_TIMEOUT.
Rendezvous read_overrides(const Environment& environment);

// For ranks that share nothing but their launcher's variables. Throws an InputError if those are too few.
Rendezvous plan_rendezvous(const Environment& environment);

// Equal for processes that reach each other over loopback. A host's name is not enough among containers.
std::string network_identity();

// Numeric, without loopback.
std::vector<std::string> own_addresses();

// Unpredictable, and made of hexadecimal digits.
std::string random_token();

}  // namespace zrun
