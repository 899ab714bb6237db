#include "hub_upload/net/curl_request.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include "core/text.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

constexpr int64_t max_reply_bytes = 64 * mebi;
constexpr long transfer_buffer_bytes = 256 * kibi;

bool is_certificate_error(CURLcode result) {
  return result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE ||
         result == CURLE_SSL_ISSUER_ERROR;
}

// libcurl's callbacks for reading, writing and headers all have this signature.
template <size_t (CurlRequest::*method)(std::span<char>)>
size_t call_method(char* bytes, size_t /*one*/, size_t size, void* self) {
  return (static_cast<CurlRequest*>(self)->*method)({bytes, size});
}

}  // namespace

template <class Value>
void CurlRequest::set(CURLoption option, Value value) {
  const CURLcode result = curl_easy_setopt(handle(), option, value);
  if (result != CURLE_OK) throw SystemError("libcurl cannot make a request: {}", curl_easy_strerror(result));
}

CurlRequest::CurlRequest(const HttpRequest& request, const NetworkOptions& options)
    : request_(request),
      idle_timeout_s_(options.idle_timeout_s),
      last_activity_s_(now_s()),
      straggler_detector_(request.payload_bytes, last_activity_s_) {
  if (!origin_of(request.url)) throw SystemError("the Hub gave an address that is not HTTP or HTTPS");
  response_.url = request.url;
  if (options.send_limit_bytes_per_s > 0) allowance_bytes_ = 0;
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_PATH_AS_IS, 1L);
  // HTTP/2 would multiplex all parts on one TCP connection, which limits throughput.
  set<long>(CURLOPT_HTTP_VERSION, CURL_HTTP_VERSION_1_1);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_TCP_KEEPALIVE, 1L);
  set(CURLOPT_FRESH_CONNECT, request.idempotent ? 0L : 1L);
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_USERAGENT, "zrun/" ZRUN_VERSION);
  set(CURLOPT_ERRORBUFFER, error_text_.data());
  if (!options.ca_file.empty()) {
    set(CURLOPT_CAINFO, options.ca_file.c_str());
    set(CURLOPT_PROXY_CAINFO, options.ca_file.c_str());
  }
  if (!options.ca_folder.empty()) {
    set(CURLOPT_CAPATH, options.ca_folder.c_str());
    set(CURLOPT_PROXY_CAPATH, options.ca_folder.c_str());
  }
  if (request.method == "HEAD") {
    set(CURLOPT_NOBODY, 1L);
  } else if (request.method == "GET") {
    set(CURLOPT_BUFFERSIZE, transfer_buffer_bytes);
  } else {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
    set(CURLOPT_INFILESIZE_LARGE, curl_off_t{request.body.size});
    set(CURLOPT_UPLOAD_BUFFERSIZE, transfer_buffer_bytes);
  }
  set_headers();
  set_callbacks();
}

void CurlRequest::set_headers() {
  const auto add = [&](const std::string& line) {
    if (line.find_first_of(std::string_view("\r\n\0", 3)) != std::string::npos) {
      throw SystemError("the Hub asked for a request header that has a line break in it");
    }
    curl_slist* longer = curl_slist_append(header_list_.get(), line.c_str());
    if (longer == nullptr) throw std::bad_alloc();
    if (!header_list_) header_list_.reset(longer);
  };
  add("Expect:");  // Saves a round trip before each body.
  for (const auto& [name, value] : request_.headers) add(fmt::format("{}: {}", name, value));
  set(CURLOPT_HTTPHEADER, header_list_.get());
}

void CurlRequest::set_callbacks() {
  for (const CURLoption option :
       {CURLOPT_READDATA, CURLOPT_SEEKDATA, CURLOPT_HEADERDATA, CURLOPT_WRITEDATA}) {
    set(option, static_cast<void*>(this));
  }
  const curl_seek_callback seek = [](void* self, curl_off_t offset, int /*from_start*/) {
    static_cast<CurlRequest*>(self)->body_offset_ = offset;
    return CURL_SEEKFUNC_OK;
  };
  set(CURLOPT_SEEKFUNCTION, seek);
  set(CURLOPT_READFUNCTION, &call_method<&CurlRequest::read_body>);
  set(CURLOPT_HEADERFUNCTION, &call_method<&CurlRequest::take_header>);
  set(CURLOPT_WRITEFUNCTION, &call_method<&CurlRequest::take_body>);
}

size_t CurlRequest::read_body(std::span<char> room) {
  int64_t count = std::min(std::ssize(room), request_.body.size - body_offset_);
  if (count == 0) return 0;
  if (allowance_bytes_) {
    count = std::min(count, static_cast<int64_t>(*allowance_bytes_));
    *allowance_bytes_ -= static_cast<double>(count);
    paused_ = count == 0;
    if (paused_) return CURL_READFUNC_PAUSE;
  }
  try {
    request_.body.read(body_offset_, std::as_writable_bytes(room.first(count)));
  } catch (...) {
    callback_failure_ = std::current_exception();
    return CURL_READFUNC_ABORT;
  }
  body_offset_ += count;
  return count;
}

size_t CurlRequest::take_header(std::span<char> bytes) {
  const std::string_view line(bytes.data(), bytes.size());
  last_activity_s_ = now_s();
  if (line.starts_with("HTTP/")) {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    response_.status = static_cast<int>(status);
    response_.headers.clear();
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    std::string& value = response_.headers[to_lower_ascii(line.substr(0, colon))];
    value += fmt::format("{}{}", value.empty() ? "" : ", ", trim(line.substr(colon + 1)));
  }
  return line.size();
}

size_t CurlRequest::take_body(std::span<char> bytes) {
  try {
    received_bytes_ += std::ssize(bytes);
    if (request_.receive && response_.ok()) {
      request_.receive(response_, std::as_bytes(bytes));
    } else if (received_bytes_ > max_reply_bytes) {
      throw SystemError("{} sent a reply of more than {}", host_of(request_.url),
                        format_bytes(max_reply_bytes));
    } else {
      response_.body.append(bytes.data(), bytes.size());
    }
    return bytes.size();
  } catch (...) {
    callback_failure_ = std::current_exception();
    return CURL_READFUNC_ABORT;  // Any count but the right one is an error.
  }
}

// The kernel buffers megabytes at once, so only bytes that the peer has acknowledged count. A successful
// reply confirms all bytes, and by then the socket may hold the next request's.
int64_t CurlRequest::delivered_bytes() const {
  curl_off_t written = 0;
  curl_easy_getinfo(handle(), CURLINFO_SIZE_UPLOAD_T, &written);
  int unacknowledged = 0;
  if (written > 0 && !response_.ok()) ::ioctl(socket_, SIOCOUTQ, &unacknowledged);
  return std::max<int64_t>(written - unacknowledged, 0);
}

double CurlRequest::round_trip_s() const {
  tcp_info connection{};
  socklen_t size = sizeof(connection);
  ::getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &connection, &size);
  return connection.tcpi_rtt * 1e-6;
}

int64_t CurlRequest::observe(double time_s) {
  const int64_t delivered = delivered_bytes();
  if (delivered + received_bytes_ != last_activity_) last_activity_s_ = time_s;
  last_activity_ = delivered + received_bytes_;

  const int64_t moved = request_.receive ? received_bytes_ : delivered;
  const int64_t before = moved_bytes_;
  moved_bytes_ = std::clamp(moved, before, request_.payload_bytes);
  straggler_detector_.observe(moved_bytes_, time_s);
  if (request_.on_progress) request_.on_progress(moved_bytes_);
  return moved_bytes_ - before;
}

std::optional<double> CurlRequest::exceeded_timeout_s(double time_s) const {
  const bool awaits_reply = last_activity_ >= request_.body.size;
  const double limit_s =
      idle_timeout_s_ * request_.timeout_factor * (awaits_reply ? request_.reply_timeout_factor : 1);
  return time_s - last_activity_s_ > limit_s ? std::optional(limit_s) : std::nullopt;
}

void CurlRequest::allow_sending(double bytes) {
  // Little allowance is carried over, so that a stalled connection does not resume with a burst.
  allowance_bytes_ = std::min(allowance_bytes_.value_or(0), bytes + 1) + bytes;
  if (std::exchange(paused_, false)) curl_easy_pause(handle(), CURLPAUSE_CONT);
}

bool CurlRequest::finish(CURLcode result) {
  if (callback_failure_) {
    outcome_.set_exception(callback_failure_);
    return false;
  }
  // A server may reject a request and close the connection before the body is sent.
  if (result == CURLE_OK || (result == CURLE_SEND_ERROR && response_.status >= 400)) {
    const bool ok = response_.ok();
    outcome_.set_value(std::move(response_));
    return ok;
  }
  // libcurl's detailed proxy error repeats the proxy's URL, including its password.
  const bool brief = error_text_[0] == '\0' || result == CURLE_COULDNT_RESOLVE_PROXY;
  give_up(is_certificate_error(result) ? NetworkError::bad_certificate : NetworkError::broken,
          brief ? curl_easy_strerror(result) : error_text_.data());
  return false;
}

void CurlRequest::give_up(NetworkError network_error, std::string text) {
  outcome_.set_value(
      {.url = request_.url, .network_error = network_error, .network_error_text = std::move(text)});
}

void CurlRequest::cancel() { outcome_.set_exception(std::make_exception_ptr(Cancelled())); }

}  // namespace zrun::hub
