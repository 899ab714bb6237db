#pragma once

#include <chrono>

#include "comm/control_messages.h"

// Another rank of the control plane, and the words for its loss.
namespace zrun::control {

inline std::string name_of(int rank, const std::string& host) {
  return fmt::format("rank {} on {}", rank, host);
}

struct Peer {
  void hear(const Progress& progress) {
    step = progress.step;
    if (!progress.calls.empty()) last_call = progress.calls.back();
  }

  Error loss(const std::string& cause) const {
    return {ExitStatus::try_again, fmt::format("lost {} {} (last collective: {}): {}", name,
                                               describe_step(step), describe(last_call), cause)};
  }

  std::string name;  // Empty until the rank joins.
  int64_t step = 0;
  Call last_call;
};

inline std::string cut_off(const std::string& cause) {
  return cause + "; look for its own message, or for a killed process or a fault on its host, and run again";
}

inline std::string silent_for(std::chrono::milliseconds limit) {
  return fmt::format(
      "it has been silent for {:g} s; look for a stopped process or a fault of its host or network, and run "
      "again, or raise peer_timeout",
      std::chrono::duration<double>(limit).count());
}

inline Error early_end_of(const std::string& name) {
  return SystemError("{} has ended while other ranks wait for it; check that all ranks run the same command",
                     name);
}

}  // namespace zrun::control
