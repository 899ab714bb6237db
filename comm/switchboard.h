#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/numbers.h"

namespace zrun {

// A connection. Numbers are not reused.
using Line = int64_t;

// TCP connections that carry frames of bytes, served by one thread of their own. Between start() and stop(),
// other threads may only call post(). A line that has ended may still be named, to no effect.
class Switchboard {
 public:
  // Called on the switchboard's thread, and never from within a call of the switchboard.
  class Client {
   public:
    virtual ~Client() = default;
    virtual void on_accepted(Line /*line*/) {}
    virtual void on_frame(Line line, const std::string& frame) = 0;
    // Unless hang_up() ended it.
    virtual void on_ended(Line line, const std::string& cause) = 0;
    // Several times a second. `uptime` leaves out the time in which this process was suspended.
    virtual void on_tick(std::chrono::milliseconds uptime) = 0;
  };

  virtual ~Switchboard() = default;

  // On the first of `ports` that is free, which it returns; 0 means any. Throws if there is none.
  virtual uint16_t listen(bool loopback_only, std::span<const uint16_t> ports) = 0;
  virtual void stop_listening() = 0;
  virtual Line dial(const std::string& host, uint16_t port) = 0;

  // A new line is a stranger's: it carries only small frames, and is ended after a few seconds. A trusted one
  // lasts, however long it is silent.
  virtual void trust(Line line) = 0;
  // Since the last byte from a trusted line, by the clock of on_tick().
  virtual std::chrono::milliseconds silence(Line line) const = 0;
  // What the kernel has room for has left when this returns, for the process may be about to end.
  virtual void send(Line line, const std::shared_ptr<const std::string>& frame) = 0;
  // Drops what is still to be sent.
  virtual void hang_up(Line line) = 0;

  virtual void post(std::function<void()> work) = 0;
  virtual void start() = 0;
  virtual void stop() = 0;
};

std::unique_ptr<Switchboard> make_switchboard(Switchboard::Client& client);

}  // namespace zrun
