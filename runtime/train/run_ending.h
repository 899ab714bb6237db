#pragma once

#include "runtime/train/publishing/publisher.h"
#include "runtime/train/saver.h"
#include "runtime/train/trainer.h"

namespace zrun {

// The three ways in which a run ends, and what each saves and uploads. Every call is collective.
struct RunEnding {
  // After the last step, or early stopping.
  void finish(const StopRequest& stop) const;
  void stop_on_signal(int signal) const;
  [[noreturn]] void fail_as_diverged(const std::string& cause) const;
  // For an error that leaves the trained state sound, such as a shard that cannot be read.
  [[noreturn]] void fail_after_saving(const SharedError& error) const;

  const Config& config;
  Feedback& feedback;
  FileSystem& files;
  Session& session;
  OutputClaim& claim;
  Saver& saver;
  Publisher* publisher = nullptr;
  int64_t timed_steps = 0;

 private:
  JobControl& job() const { return session.hardware().job(); }
  void update_model_card() const;
  void finish_computing() const;
  void save_profile() const;
  void publish(bool with_model, const std::function<bool()>& cancelled) const;
  void publish_before_failing() const;
};

}  // namespace zrun
