#include "hub_upload/net/http_client.h"

#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <deque>
#include <thread>

#include "hub_upload/net/curl_request.h"

namespace zrun::hub {
namespace {

namespace asio = boost::asio;
using namespace std::chrono_literals;

constexpr auto inspection_interval = 50ms;
constexpr long max_idle_connections = 64;
// Smaller requests measure the server's latency, not the connection's speed.
constexpr int64_t min_measured_bytes = mebi;
constexpr size_t remembered_rates = 8;

// A socket that libcurl owns and closes.
struct WatchedSocket {
  asio::posix::stream_descriptor descriptor;
  int wanted_events = 0;
  int awaited_events = 0;
};

CURLM* new_multi_handle() {
  static const CURLcode initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURLM* multi = initialised == CURLE_OK ? curl_multi_init() : nullptr;
  if (multi == nullptr) throw SystemError("libcurl cannot start: {}", curl_easy_strerror(initialised));
  return multi;
}

}  // namespace

class HttpClient::Loop {
 public:
  Loop(NetworkOptions options, std::function<bool()> has_queue)
      : options_(std::move(options)), has_queue_(std::move(has_queue)) {
    curl_multi_setopt(multi_, CURLMOPT_MAXCONNECTS, max_idle_connections);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, &Loop::on_socket_change);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, &Loop::on_timer_change);
    thread_ = std::thread([this] {
      block_write_signals();
      const auto keep_running = asio::make_work_guard(events_);
      events_.run();
      curl_multi_cleanup(multi_);
      for (const auto& [number, socket] : sockets_) socket->descriptor.release();
    });
  }

  ~Loop() {
    events_.stop();
    thread_.join();
  }

  HttpResponse perform(const HttpRequest& request, const Stop& stop) {
    throw_if_stopped(stop);
    auto curl_request = std::make_shared<CurlRequest>(request, options_);
    std::future<HttpResponse> outcome = curl_request->outcome();
    const std::weak_ptr<CurlRequest> running = curl_request;
    asio::post(events_, [this, owned = std::move(curl_request)] { add(owned); });
    const std::stop_callback on_stop(stop, [&] {
      asio::post(events_, [this, running] {
        if (const auto stopped = running.lock()) remove(stopped->handle())->cancel();
      });
    });
    return outcome.get();
  }

  int64_t moved_bytes() const { return moved_bytes_; }

 private:
  static int on_socket_change(CURL* handle, curl_socket_t number, int events, void* self, void* /*unused*/) {
    return static_cast<Loop*>(self)->watch(handle, number, events) ? 0 : -1;
  }

  static int on_timer_change(CURLM* /*multi*/, long timeout_ms, void* self) {
    Loop& loop = *static_cast<Loop*>(self);
    loop.curl_timer_.expires_after(std::chrono::milliseconds(timeout_ms));
    if (timeout_ms < 0) return 0;
    loop.curl_timer_.async_wait([&loop](boost::system::error_code cancelled) {
      if (!cancelled) loop.advance(CURL_SOCKET_TIMEOUT, 0);
    });
    return 0;
  }

  bool watch(CURL* handle, int number, int events) {
    std::shared_ptr<WatchedSocket>& socket = sockets_[number];
    if (!socket) socket = std::make_shared<WatchedSocket>(asio::posix::stream_descriptor(events_));
    if (events == CURL_POLL_REMOVE) {
      socket->wanted_events = 0;
      socket->descriptor.release();
      sockets_.erase(number);
      return true;
    }
    if (const auto user = requests_.find(handle); user != requests_.end()) user->second->use_socket(number);
    boost::system::error_code error;
    if (!socket->descriptor.is_open()) error = socket->descriptor.assign(number, error);
    socket->wanted_events = events;
    if (!error) await_events(socket);
    return !error;
  }

  void await_events(const std::shared_ptr<WatchedSocket>& socket) {
    using Wait = asio::posix::stream_descriptor::wait_type;
    for (const int event : {CURL_POLL_IN, CURL_POLL_OUT}) {
      if ((socket->wanted_events & ~socket->awaited_events & event) == 0) continue;
      socket->awaited_events |= event;
      socket->descriptor.async_wait(event == CURL_POLL_IN ? Wait::wait_read : Wait::wait_write,
                                    [this, socket, event](boost::system::error_code /*curl finds it*/) {
                                      socket->awaited_events &= ~event;
                                      if ((socket->wanted_events & event) == 0) return;
                                      advance(socket->descriptor.native_handle(),
                                              event == CURL_POLL_IN ? CURL_CSELECT_IN : CURL_CSELECT_OUT);
                                      await_events(socket);
                                    });
    }
  }

  void advance(curl_socket_t socket, int events) {
    int count = 0;
    curl_multi_socket_action(multi_, socket, events, &count);
    while (const CURLMsg* ended = curl_multi_info_read(multi_, &count)) {
      const CURLcode result = ended->data.result;
      CURL* handle = ended->easy_handle;
      moved_bytes_ += requests_.at(handle)->observe(now_s());
      const std::shared_ptr<CurlRequest> curl_request = remove(handle);
      const bool measured = curl_request->request().payload_bytes >= min_measured_bytes;
      if (!curl_request->finish(result) || !measured) continue;
      recent_rates_.push_back(curl_request->straggler_detector().average_rate(now_s()));
      if (recent_rates_.size() > remembered_rates) recent_rates_.pop_front();
    }
  }

  void add(const std::shared_ptr<CurlRequest>& curl_request) {
    requests_[curl_request->handle()] = curl_request;
    if (const CURLMcode result = curl_multi_add_handle(multi_, curl_request->handle()); result != CURLM_OK) {
      remove(curl_request->handle())->give_up(NetworkError::broken, curl_multi_strerror(result));
    } else if (!inspecting_) {
      inspected_s_ = now_s();
      schedule_inspection();
    }
  }

  // Closes the connection if the request has not finished.
  std::shared_ptr<CurlRequest> remove(CURL* handle) {
    curl_multi_remove_handle(multi_, handle);
    return std::move(requests_.extract(handle).mapped());
  }

  void schedule_inspection() {
    inspecting_ = !requests_.empty();
    if (!inspecting_) return;
    inspection_timer_.expires_after(inspection_interval);
    inspection_timer_.async_wait([this](boost::system::error_code /*never cancelled*/) {
      const double time_s = now_s();
      for (const auto& [handle, curl_request] : requests_) moved_bytes_ += curl_request->observe(time_s);
      drop_bad_connections(time_s);
      if (options_.send_limit_bytes_per_s > 0) divide_rate_limit(options_.send_limit_bytes_per_s, time_s);
      inspected_s_ = time_s;
      schedule_inspection();
    });
  }

  void drop_bad_connections(double time_s) {
    for (auto next = requests_.begin(); next != requests_.end();) {
      CurlRequest& curl_request = *(next++)->second;
      if (const std::optional<double> limit_s = curl_request.exceeded_timeout_s(time_s)) {
        remove(curl_request.handle())
            ->give_up(NetworkError::timed_out, fmt::format("silent for {:g} s", *limit_s));
      } else if (is_too_slow(curl_request)) {
        remove(curl_request.handle())->give_up(NetworkError::slow, "much slower than the other connections");
      }
    }
  }

  bool is_too_slow(CurlRequest& curl_request) const {
    const HttpRequest& request = curl_request.request();
    if (request.payload_bytes < min_measured_bytes || !request.replace_if_slow) return false;
    if (options_.send_limit_bytes_per_s > 0) return false;
    if (curl_request.straggler_detector().has_moved_all() && has_queue_()) return false;
    std::vector<double> rates(recent_rates_.begin(), recent_rates_.end());
    for (const auto& [handle, other] : requests_) {
      const std::optional<double> rate = other->straggler_detector().present_rate();
      if (rate && other.get() != &curl_request) rates.push_back(*rate);
    }
    return curl_request.straggler_detector().should_be_replaced(typical_rate(std::move(rates)),
                                                                curl_request.round_trip_s());
  }

  void divide_rate_limit(double bytes_per_s, double time_s) {
    std::vector<CurlRequest*> senders;
    for (const auto& [handle, curl_request] : requests_) {
      if (curl_request->has_more_to_send()) senders.push_back(curl_request.get());
    }
    const double bytes = bytes_per_s * std::min(time_s - inspected_s_, 1.0);
    for (CurlRequest* sender : senders) sender->allow_sending(bytes / static_cast<double>(senders.size()));
  }

  NetworkOptions options_;
  std::function<bool()> has_queue_;
  asio::io_context events_;
  asio::steady_timer curl_timer_{events_};
  asio::steady_timer inspection_timer_{events_};
  CURLM* multi_ = new_multi_handle();
  std::map<int, std::shared_ptr<WatchedSocket>> sockets_;
  std::map<CURL*, std::shared_ptr<CurlRequest>> requests_;
  std::deque<double> recent_rates_;
  bool inspecting_ = false;
  double inspected_s_ = 0;
  std::atomic<int64_t> moved_bytes_ = 0;
  std::thread thread_;
};

HttpClient::HttpClient(NetworkOptions options, std::function<bool()> has_queue)
    : loop_(std::make_unique<Loop>(std::move(options), std::move(has_queue))) {}

HttpClient::~HttpClient() = default;

HttpResponse HttpClient::perform(const HttpRequest& request, const Stop& stop) {
  return loop_->perform(request, stop);
}

int64_t HttpClient::moved_bytes() const { return loop_->moved_bytes(); }

}  // namespace zrun::hub
