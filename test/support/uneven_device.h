#pragma once

#include <chrono>
#include <cstring>
#include <thread>

#include "compute/cpu/cpu_device.h"

namespace zrun::test {

// The CPU device, made unkind: memory starts as NaN, and one stream runs far behind the other. Reading what
// was never written, or missing a wait, then changes the result.
class UnevenDevice final : public Device {
 public:
  UnevenDevice(int threads, StreamRole slow_role) : inner_(make_cpu_device(threads)), slow_role_(slow_role) {}

  std::string description() const override { return inner_->description(); }
  std::unique_ptr<Event> make_event() override { return inner_->make_event(); }

  DeviceMemory allocate(int64_t bytes) override {
    DeviceMemory memory = inner_->allocate(bytes);
    std::memset(memory.get(), 0xff, bytes);
    return memory;
  }

  std::unique_ptr<Stream> make_stream(StreamRole role) override {
    std::unique_ptr<Stream> stream = inner_->make_stream(role);
    return role == slow_role_ ? std::make_unique<SlowStream>(std::move(stream)) : std::move(stream);
  }

 private:
  class SlowStream final : public Stream {
   public:
    explicit SlowStream(std::unique_ptr<Stream> inner) : inner_(std::move(inner)) {}
    void run(const Operation& operation) override { inner_->run(operation); }
    void call(std::function<void()> host_function) override { inner_->call(std::move(host_function)); }
    void upload(std::span<const std::byte> bytes, const Tensor& to) override { inner_->upload(bytes, to); }
    void download(const Tensor& from, std::span<std::byte> bytes) override { inner_->download(from, bytes); }
    void record(Event& event) override { inner_->record(event); }
    void synchronize() override { inner_->synchronize(); }
    void wait(const Event& event) override {
      inner_->wait(event);
      inner_->call([] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); });
    }

   private:
    std::unique_ptr<Stream> inner_;
  };

  std::unique_ptr<Device> inner_;
  StreamRole slow_role_;
};

}  // namespace zrun::test
