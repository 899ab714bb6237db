#pragma once

#include <chrono>
#include <memory>
#include <span>

#include "comm/call_ledger.h"
#include "comm/job_control.h"
#include "proto/control.pb.h"

// Another rank of the control plane, and the words for its loss.
namespace zrun::control {

constexpr uint32_t protocol_version = 3;

using Frame = std::shared_ptr<const std::string>;

template <class Fill>
Frame make_frame(const Fill& fill) {
  proto::ControlMessage message;
  fill(message);
  return std::make_shared<const std::string>(message.SerializeAsString());
}

// A rank's step and its latest calls.
struct Progress {
  int64_t step = 0;
  std::vector<Call> calls;
};

inline Frame heartbeat_frame(int64_t step, std::span<const Call> calls) {
  return make_frame([&](proto::ControlMessage& message) {
    message.mutable_heartbeat()->set_step(step);
    for (const Call& call : calls) {
      proto::CollectiveCall& out = *message.mutable_heartbeat()->add_calls();
      out.set_kind(static_cast<uint32_t>(call.kind));
      out.set_bytes(call.bytes);
      out.set_senders(call.senders);
      out.set_step(call.step);
    }
  });
}

inline Progress progress_in(const proto::Heartbeat& heartbeat) {
  Progress progress{heartbeat.step()};
  for (const proto::CollectiveCall& call : heartbeat.calls()) {
    progress.calls.push_back(
        {static_cast<Call::Kind>(call.kind()), call.bytes(), call.senders(), call.step()});
  }
  return progress;
}

inline std::string name_of(int rank, const std::string& host) {
  return fmt::format("rank {} on {}", rank, host);
}

struct Peer {
  void update(const Progress& progress) {
    step = progress.step;
    if (!progress.calls.empty()) last_call = progress.calls.back();
  }

  Error lost_error(const std::string& cause) const {
    return {ExitStatus::try_again, fmt::format("lost {} {} (last collective: {}): {}", name,
                                               describe_step(step), describe(last_call), cause)};
  }

  std::string name;  // Empty until the rank joins.
  int64_t step = 0;
  Call last_call;
};

inline std::string disconnected(const std::string& cause) {
  return cause +
         "; look for its own message, or for a killed process or a hardware problem on its host, and run "
         "again";
}

inline std::string silent_for(std::chrono::milliseconds limit) {
  return fmt::format(
      "it has been silent for {:g} s; look for a stopped process or a problem with its host or network, and "
      "run again, or raise peer_timeout",
      std::chrono::duration<double>(limit).count());
}

inline Error exited_early(const std::string& name) {
  return SystemError("{} has ended while other ranks wait for it; check that all ranks run the same command",
                     name);
}

}  // namespace zrun::control
