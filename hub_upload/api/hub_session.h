#pragma once

#include <atomic>
#include <limits>
#include <mutex>
#include <set>

#include "hub_upload/api/progress_tracker.h"
#include "hub_upload/api/replies.h"
#include "hub_upload/api/settings.h"
#include "hub_upload/net/connection_pool.h"

namespace zrun::hub {

// For requests that the server takes a long time to process.
constexpr double slow_reply_timeout_factor = 10;

// The network state that all threads of one transfer share: connections, the token and the retry budget.
class HubSession {
 public:
  HubSession(HubSettings settings, ProgressTracker& tracker);

  const HubSettings& settings() const { return settings_; }
  ProgressTracker& tracker() { return tracker_; }
  ConnectionPool& pool() { return pool_; }
  int64_t moved_bytes() const { return http_.moved_bytes(); }
  int64_t retries() const { return retries_; }

  bool is_hub_address(const std::string& url) const;

  // Makes one attempt and follows redirects. The Authorization header is never sent to another origin.
  HttpResponse send(HttpRequest request, const Stop& stop);
  // Like send(), and adds the user's token if the URL belongs to the Hub.
  HttpResponse send_with_token(HttpRequest request, const Stop& stop);

  // Like the two above, but transient failures are retried.
  HttpResponse call(const std::string& action, const HttpRequest& request, const Stop& stop);
  HttpResponse call_with_token(const std::string& action, const HttpRequest& request, const Stop& stop);

  // Resets the retry budget of every request that is failing.
  void note_progress();

  void notify_once(const Message& message);

 private:
  friend class Retry;
  std::string token(const Stop& stop);
  void look_for_newer_token(const Stop& stop);

  HubSettings settings_;
  ProgressTracker& tracker_;
  ConnectionPool pool_;
  HttpClient http_;
  std::mutex mutex_;
  // Guards the next two members. It is not a mutex, because waiting for a login's renewal must be stoppable.
  Semaphore token_lock_{1};
  std::string token_;
  double login_check_s_ = 0;
  std::set<std::string> notified_;
  std::atomic<bool> was_answered_ = false;
  std::atomic<double> progress_s_ = 0;
  std::atomic<double> reported_s_ = -std::numeric_limits<double>::infinity();
  std::atomic<int64_t> retries_ = 0;
};

// The retry state of one request.
class Retry {
 public:
  Retry(HubSession& session, std::string action, Stop stop)
      : session_(session), action_(std::move(action)), stop_(std::move(stop)) {}

  // Whether the response is a transient failure, which should be passed to wait_after().
  static bool is_needed_after(const HttpResponse& response) {
    return response.network_error != NetworkError::none || is_transient(response);
  }

  // Repeats `attempt` until it succeeds or fails permanently.
  HttpResponse run(const HttpRequest& request, const std::function<HttpResponse(HttpRequest)>& attempt);

  // Waits before the next attempt, or throws if the budget is spent.
  void wait_after(const HttpResponse& failure);

  // Waits without checking the budget, for a caller that counts attempts itself.
  void pause_after(const HttpResponse& failure);

  // Lengthens the next attempt's timeout if earlier attempts have timed out.
  HttpRequest adjusted(HttpRequest request) const;

 private:
  void report_retry(const HttpResponse& failure, double wait_s);

  HubSession& session_;
  std::string action_;
  Stop stop_;
  int failures_ = 0;
  int timeouts_ = 0;
  int replacements_ = 0;
  double first_failure_s_ = 0;
};

// `hf auth login` creates a token that expires, and stores its refresh token in stored_tokens, beside the
// token file.
// The official client also renews a login this long before it expires.
constexpr int64_t login_renewal_margin_s = int64_t{24} * 3600;

// Returns the token to use in place of `token`, which came from the token file. A login that expires within a
// day is renewed, and saved for other processes. If that fails, this warns and returns `token`.
std::string renewed_login(HubSession& session, const std::string& token, const Stop& stop);

// Warns if the token expires within `horizon_s` and nothing here can renew it.
void warn_of_expiring_login(HubSession& session, int64_t horizon_s);

}  // namespace zrun::hub
