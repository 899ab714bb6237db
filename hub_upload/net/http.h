#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "core/numbers.h"

namespace zrun::hub {

// Names are in lower case.
using Headers = std::map<std::string, std::string>;

// Why an exchange ended without a whole reply.
enum class Mishap { none, broken, silent, slow, untrusted };

struct HttpResponse {
  int status = 0;
  Headers headers;
  std::string body;
  std::string url;  // Of the request that it answers. It can hold a signature, so never show it.
  Mishap mishap = Mishap::none;
  std::string mishap_text;

  bool ok() const { return mishap == Mishap::none && status >= 200 && status < 300; }
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// Read as it is sent, and again from any offset if a request is repeated.
struct HttpBody {
  int64_t size = 0;
  std::function<void(int64_t offset, std::span<std::byte> bytes)> read;
};

// `bytes` must outlive the request.
inline HttpBody borrowed_body(std::span<const std::byte> bytes) {
  return {std::ssize(bytes), [bytes](int64_t offset, std::span<std::byte> wanted) {
            std::ranges::copy(bytes.subspan(offset, wanted.size()), wanted.begin());
          }};
}

inline HttpBody text_body(std::string text) {
  const int64_t size = std::ssize(text);
  return {size, [kept = std::make_shared<const std::string>(std::move(text))](int64_t offset,
                                                                              std::span<std::byte> wanted) {
            std::memcpy(wanted.data(), kept->data() + offset, wanted.size());
          }};
}

// Its callbacks run on the network thread. What they throw ends the exchange and reaches the caller.
struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Headers headers;
  HttpBody body;
  // If set, takes the body of a 2xx reply as it arrives.
  std::function<void(const HttpResponse& head, std::span<const std::byte> bytes)> receive;

  // The file data that this request moves, either way. Such requests are compared to find slow connections.
  int64_t payload_bytes = 0;
  std::function<void(int64_t moved_bytes)> on_progress;
  bool replace_if_slow = true;

  // Multiples of the client's silence limit: at any time, and on top of that while the reply is awaited.
  double patience = 1;
  double reply_patience = 1;
  // A redirect to another origin is then answered with an empty 200 that has its address.
  bool stays_on_origin = false;
  // libcurl silently repeats a request when a reused connection dies. False takes a new connection.
  bool idempotent = true;
};

}  // namespace zrun::hub
