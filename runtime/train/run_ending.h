#pragma once

#include "runtime/session/checkpoints/output_claim.h"
#include "runtime/train/saver.h"
#include "runtime/train/stop_request.h"

namespace zrun {

// The three ways in which a run ends, and what each saves and uploads. Every call is collective.
class RunEnding {
 public:
  struct Parts {
    const Config& config;
    Communicator& communicator;
    Feedback& feedback;
    FileSystem& files;
    const Engine& engine;
    OutputClaim& claim;
    Saver& saver;
    Publisher* publisher = nullptr;
    const Trace* trace = nullptr;
    const OperationTimes* operation_times = nullptr;
    int64_t timed_steps = 0;
  };

  explicit RunEnding(const Parts& parts) : parts_(parts) {}

  // After the last step.
  void finish(const StopRequest& stop) const;
  void stop_early(int signal, int64_t step) const;
  [[noreturn]] void fail_as_diverged(const std::string& cause) const;

 private:
  void update_what_describes_the_result() const;
  void finish_computing() const;
  void save_profile() const;
  void publish(bool with_model, const std::function<bool()>& cancelled) const;
  void publish_before_failing() const;

  Parts parts_;
};

}  // namespace zrun
