#pragma once

#include <curl/curl.h>

#include <array>
#include <exception>
#include <future>
#include <optional>

#include "hub_upload/net/http_client.h"
#include "hub_upload/net/pace.h"

namespace zrun::hub {

// One request and its reply on a libcurl handle. Once it is made, only the network thread touches it.
class Exchange {
 public:
  Exchange(const HttpRequest& request, const NetworkOptions& options);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  CURL* handle() const { return handle_.get(); }
  const HttpRequest& request() const { return request_; }
  Pace& pace() { return pace_; }
  std::future<HttpResponse> outcome() { return outcome_.get_future(); }

  void use_socket(int socket) { socket_ = socket; }
  double round_trip_s() const;

  // Looks at what has moved, and returns the payload bytes that are new.
  int64_t observe(double time_s);
  // The limit that it has been silent for, if it has.
  std::optional<double> exceeded_silence_s(double time_s) const;

  bool has_more_to_send() const { return body_offset_ < request_.body.size; }
  void allow_sending(double bytes);

  // Each hands the outcome to the caller, which may then destroy the request. `finish` is true for a 2xx.
  bool finish(CURLcode result);
  void give_up(Mishap mishap, std::string text);
  void cancel();

 private:
  template <class Value>
  void set(CURLoption option, Value value);
  void set_headers();
  void set_callbacks();
  size_t read_body(std::span<std::byte> room);
  size_t take_header(std::string_view line);
  size_t take_body(std::span<const std::byte> bytes);
  int64_t delivered_bytes() const;

  const HttpRequest& request_;
  double silence_limit_s_;
  std::optional<double> allowance_bytes_;  // Only under a rate limit.
  bool paused_ = false;
  int socket_ = -1;
  int64_t body_offset_ = 0;
  int64_t received_bytes_ = 0;
  int64_t moved_bytes_ = 0;
  int64_t last_activity_ = 0;
  double last_activity_s_;
  Pace pace_;
  HttpResponse response_;
  std::exception_ptr callback_failure_;
  std::promise<HttpResponse> outcome_;
  std::array<char, CURL_ERROR_SIZE> error_text_{};
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> header_list_{nullptr, curl_slist_free_all};
  std::unique_ptr<CURL, void (*)(CURL*)> handle_{curl_easy_init(), curl_easy_cleanup};
};

}  // namespace zrun::hub
