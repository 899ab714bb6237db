#pragma once

#include <chrono>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "core/numbers.h"

namespace zrun {

// On the wire, each frame is preceded by its size.
using FrameSize = uint32_t;

// Splits the byte stream of one connection into frames.
class FrameReader {
 public:
  static constexpr int64_t max_frame_bytes = 1 * gibi;
  static constexpr int64_t max_handshake_bytes = 4 * kibi;

  void trust() { limit_ = max_frame_bytes; }
  void append(std::string_view bytes) { inbox_.append(bytes); }

  // Whether the next frame exceeds the size limit. If it does, nothing more can be read.
  bool is_refused() const { return std::cmp_greater(next_size(), limit_); }

  std::optional<std::string> next() {
    const size_t size = next_size();
    if (is_refused() || inbox_.size() < sizeof(FrameSize) + size) return std::nullopt;
    std::string frame = inbox_.substr(sizeof(FrameSize), size);
    inbox_.erase(0, sizeof(FrameSize) + size);
    return frame;
  }

 private:
  FrameSize next_size() const {
    FrameSize size = 0;
    if (inbox_.size() >= sizeof(size)) std::memcpy(&size, inbox_.data(), sizeof(size));
    return size;
  }

  int64_t limit_ = max_handshake_bytes;
  std::string inbox_;
};

// Ids are never reused.
using ConnectionId = int64_t;

// TCP connections that carry frames of bytes, served by one dedicated thread. Between start() and stop(),
// other threads may call only post(). A call that names a closed connection does nothing.
class FrameServer {
 public:
  // Its functions run on the server's thread, and never from inside a call to the server.
  class Handler {
   public:
    virtual ~Handler() = default;
    virtual void on_accepted(ConnectionId /*id*/) {}
    virtual void on_frame(ConnectionId id, const std::string& frame) = 0;
    // Not called for a connection that close() has ended.
    virtual void on_ended(ConnectionId id, const std::string& cause) = 0;
    // Called several times a second. `uptime` excludes time during which this process was suspended.
    virtual void on_tick(std::chrono::milliseconds uptime) = 0;
  };

  virtual ~FrameServer() = default;

  // Listens on the first free port of `ports` and returns it; 0 means any port. Throws if none is free.
  virtual uint16_t listen(bool loopback_only, std::span<const uint16_t> ports) = 0;
  virtual void stop_listening() = 0;
  virtual ConnectionId connect(const std::string& host, uint16_t port) = 0;

  // Marks a connection as authenticated. Until then it may send only small frames, and is closed after a few
  // seconds. Afterwards it stays open, however long it is silent.
  virtual void trust(ConnectionId id) = 0;
  // The time since a trusted connection's last byte, on the clock of on_tick().
  virtual std::chrono::milliseconds silence(ConnectionId id) const = 0;
  // Writes as much as the kernel accepts before it returns, because the process may be about to exit.
  virtual void send(ConnectionId id, const std::shared_ptr<const std::string>& frame) = 0;
  // Discards any frames that have not been sent.
  virtual void close(ConnectionId id) = 0;

  virtual void post(std::function<void()> work) = 0;
  virtual void start() = 0;
  virtual void stop() = 0;
};

std::unique_ptr<FrameServer> make_frame_server(FrameServer::Handler& handler);

}  // namespace zrun
