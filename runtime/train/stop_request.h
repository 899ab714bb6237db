#pragma once

#include <functional>

namespace zrun {

// How a program asks a run to save and end. The library handles no signal itself.
struct StopRequest {
  // Called before the first step: until then there is no work to lose.
  std::function<void()> begin_listening = [] {};
  // The signal that has asked, or 0. One rank's is enough.
  std::function<int()> signal = [] { return 0; };
};

}  // namespace zrun
