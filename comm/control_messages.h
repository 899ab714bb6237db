#pragma once

#include <memory>
#include <span>

#include "comm/call_ledger.h"
#include "comm/job_failure.h"
#include "proto/control.pb.h"

namespace zrun::control {

constexpr uint32_t protocol_version = 2;

using Frame = std::shared_ptr<const std::string>;

template <class Fill>
Frame make_frame(const Fill& fill) {
  proto::ControlMessage message;
  fill(message);
  return std::make_shared<const std::string>(message.SerializeAsString());
}

inline Frame failure_frame(const JobFailure& error) {
  return make_frame([&](proto::ControlMessage& message) {
    message.mutable_failure()->set_exit_status(static_cast<int>(error.status()));
    message.mutable_failure()->set_cause(error.what());
    message.mutable_failure()->set_reporter(error.reporter());
  });
}

inline Frame leaving_frame() {
  return make_frame([](proto::ControlMessage& message) { message.set_leaving(true); });
}

// How far a rank has come.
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

}  // namespace zrun::control
