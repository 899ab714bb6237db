#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "compute/operations.h"

namespace zrun {

// Marks a point in a stream's work, like a CUDA event. An event that was never recorded counts as complete.
class Event {
 public:
  virtual ~Event() = default;
};

// An asynchronous, in-order queue of work, driven by one host thread. After a failure, the results of its
// remaining work, and of any stream that waits for it, cannot be read: synchronizing throws the cause.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void run(const Operation& operation) = 0;
  virtual void call(std::function<void()> host_function) = 0;

  // `bytes` may be reused as soon as this returns.
  virtual void upload(std::span<const std::byte> bytes, const Tensor& to) = 0;
  // Returns once the stream has caught up and `bytes` is filled.
  virtual void download(const Tensor& from, std::span<std::byte> bytes) = 0;

  virtual void record(Event& event) = 0;
  // Later work waits for the event's latest record so far; recording it again has no effect on this wait.
  virtual void wait(const Event& event) = 0;
  virtual void synchronize() = 0;

  // These synchronize with a program that embeds zrun. On a GPU, `foreign` is that program's cudaStream_t. On
  // a CPU, the program computes on the calling thread.
  virtual void wait_for_foreign(void* /*foreign*/) {}
  virtual void make_foreign_wait(void* /*foreign*/) { synchronize(); }
};

enum class DeviceKind { cpu, cuda };
enum class StreamRole { compute, communication, to_device, to_host };

using DeviceMemory = std::shared_ptr<std::byte>;

// Memory must outlive the streams that use it.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::string description() const = 0;
  // Aligned to 256 bytes, with unspecified contents.
  virtual DeviceMemory allocate(int64_t bytes) = 0;
  // Host memory that streams can use like the device's own. Only op::Copy is fast on it.
  virtual DeviceMemory allocate_pinned(int64_t bytes) { return allocate(bytes); }
  virtual std::unique_ptr<Stream> make_stream(StreamRole role) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
};

}  // namespace zrun
