#pragma once

#include <curl/curl.h>

#include <array>
#include <exception>
#include <future>
#include <optional>

#include "hub_upload/net/http_client.h"
#include "hub_upload/net/straggler_detector.h"

namespace zrun::hub {

// One request and its reply on a libcurl handle. After construction, only the network thread uses it.
class CurlRequest {
 public:
  CurlRequest(const HttpRequest& request, const NetworkOptions& options);
  CurlRequest(const CurlRequest&) = delete;
  CurlRequest& operator=(const CurlRequest&) = delete;

  CURL* handle() const { return handle_.get(); }
  const HttpRequest& request() const { return request_; }
  StragglerDetector& straggler_detector() { return straggler_detector_; }
  std::future<HttpResponse> outcome() { return outcome_.get_future(); }

  void use_socket(int socket) { socket_ = socket; }
  double round_trip_s() const;

  // Updates the progress, and returns the payload bytes transferred since the last call.
  int64_t observe(double time_s);
  // Returns the idle timeout if it has been exceeded.
  std::optional<double> exceeded_timeout_s(double time_s) const;

  bool has_more_to_send() const { return body_offset_ < request_.body.size; }
  void allow_sending(double bytes);

  // Each of these passes the outcome to the caller, which may then destroy the request. finish() returns true
  // for a 2xx reply.
  bool finish(CURLcode result);
  void give_up(NetworkError network_error, std::string text);
  void cancel();

 private:
  template <class Value>
  void set(CURLoption option, Value value);
  void set_headers();
  void set_callbacks();
  size_t read_body(std::span<char> room);
  size_t take_header(std::span<char> bytes);
  size_t take_body(std::span<char> bytes);
  int64_t delivered_bytes() const;

  const HttpRequest& request_;
  double idle_timeout_s_;
  std::optional<double> allowance_bytes_;  // Only under a rate limit.
  bool paused_ = false;
  int socket_ = -1;
  int64_t body_offset_ = 0;
  int64_t received_bytes_ = 0;
  int64_t moved_bytes_ = 0;
  int64_t last_activity_ = 0;
  double last_activity_s_;
  StragglerDetector straggler_detector_;
  HttpResponse response_;
  std::exception_ptr callback_failure_;
  std::promise<HttpResponse> outcome_;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> header_list_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace zrun::hub
