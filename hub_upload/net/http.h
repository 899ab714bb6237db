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

// Why a request ended without a complete reply.
enum class NetworkError { none, broken, timed_out, slow, bad_certificate };

struct HttpResponse {
  int status = 0;
  Headers headers;
  std::string body;
  std::string url;  // The request's URL. It can hold a signature, so never show it.
  NetworkError network_error = NetworkError::none;
  std::string network_error_text;

  bool ok() const { return network_error == NetworkError::none && status >= 200 && status < 300; }
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// It is read while it is sent, and may be read again from any offset if the request is repeated.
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

// The callbacks run on the network thread. An exception in one ends the request and reaches the caller.
struct HttpRequest {
  std::string method = "GET";
  std::string url;
  Headers headers;
  HttpBody body;
  // If set, takes the body of a 2xx reply as it arrives.
  std::function<void(const HttpResponse& head, std::span<const std::byte> bytes)> receive;

  // The file bytes that this request uploads or downloads. Such requests are compared to find slow
  // connections.
  int64_t payload_bytes = 0;
  std::function<void(int64_t moved_bytes)> on_progress;
  bool replace_if_slow = true;

  // These multiply the client's idle timeout. The second applies in addition while the reply is awaited.
  double timeout_factor = 1;
  double reply_timeout_factor = 1;
  // If true, a redirect to another origin is not followed, and gives an empty 200 with the target's URL.
  bool stays_on_origin = false;
  // libcurl silently repeats a request if a reused connection dies. False forces a new connection.
  bool idempotent = true;
};

}  // namespace zrun::hub
