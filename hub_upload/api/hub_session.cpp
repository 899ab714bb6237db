#include "hub_upload/api/hub_session.h"

#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <random>

#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

constexpr int max_redirects = 10;

bool should_follow(const HttpRequest& request, const HttpResponse& response) {
  const bool keeps_method = response.status == 307 || response.status == 308;
  const bool only_reads = request.method == "GET" || request.method == "HEAD";
  return response.network_error == NetworkError::none && response.headers.contains("location") &&
         (keeps_method || (only_reads && response.status >= 301 && response.status <= 303));
}

void follow(HttpRequest& request, const HttpResponse& redirect) {
  const std::optional<std::string> target = resolve_url(request.url, redirect.header("location"));
  const std::string from = origin_of(request.url).value_or("");
  const std::string to = origin_of(target.value_or("")).value_or("");
  if (!target || (from.starts_with("https:") && !to.starts_with("https:"))) {
    throw SystemError("{} redirects to an address that is not HTTPS", host_of(request.url));
  }
  if (to != from) request.headers.erase("authorization");
  request.url = *target;
}

// Error replies are shown to the user, and a server may quote the credential that it rejects.
void hide_credential(const HttpRequest& request, HttpResponse& response) {
  const auto header = request.headers.find("authorization");
  if (header == request.headers.end() || response.ok()) return;
  const std::string secret = header->second.substr(header->second.find(' ') + 1);
  constexpr size_t min_secret_size = 6;  // A shorter token is a placeholder, and could match ordinary words.
  if (secret.size() < min_secret_size) return;
  boost::replace_all(response.body, secret, "***");
  for (auto& [name, value] : response.headers) {
    if (name != "location") boost::replace_all(value, secret, "***");
  }
}

constexpr int min_attempts = 3;
constexpr int max_replacements = 2;
constexpr double first_wait_s = 0.2;
constexpr double max_backoff_s = 30;
constexpr double max_requested_wait_s = 2 * 3600;
// An endpoint that has never answered is more likely misconfigured than down.
constexpr double first_contact_budget_s = 3;
constexpr double report_interval_s = 30;

double backoff_s(int failures) {
  thread_local std::minstd_rand random(std::random_device{}());
  const double full_s = std::min(std::ldexp(first_wait_s, failures - 1), max_backoff_s);
  return std::uniform_real_distribution(full_s / 2, full_s)(random);
}

}  // namespace

HubSession::HubSession(HubSettings settings, ProgressTracker& tracker)
    : settings_(std::move(settings)),
      tracker_(tracker),
      pool_(settings_.max_connections, [this] { return http_.moved_bytes(); }),
      http_(settings_.network, [this] { return pool_.has_queue(); }),
      token_(settings_.token) {
  if (settings_.offline) {
    throw InputError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids requests to the Hub; unset it");
  }
}

bool HubSession::is_hub_address(const std::string& url) const {
  return origin_of(url) == origin_of(settings_.endpoint);
}

HttpResponse HubSession::send(HttpRequest request, const Stop& stop) {
  for (int redirects = 0; redirects <= max_redirects; ++redirects) {
    HttpResponse response = http_.perform(request, stop);
    hide_credential(request, response);
    if (response.network_error == NetworkError::none) was_answered_ = true;
    if (const std::string warning = response.header("x-hf-warning"); !warning.empty()) {
      notify_once(zrun::warning("the Hub says: {}", printable_line(warning)));
    }
    if (should_follow(request, response)) {
      const std::optional<std::string> origin = origin_of(request.url);
      follow(request, response);
      if (request.stays_on_origin && origin_of(request.url) != origin) {
        return {.status = 200, .url = request.url};
      }
      continue;
    }
    if (request.payload_bytes > 0) {
      pool_.count_outcome(response.status == 429 || response.status == 503 ||
                          response.network_error == NetworkError::timed_out);
    }
    return response;
  }
  throw SystemError("{} redirects more than {} times", host_of(request.url), max_redirects);
}

HttpResponse HubSession::send_with_token(HttpRequest request, const Stop& stop) {
  if (!is_hub_address(request.url)) return send(std::move(request), stop);
  const auto send_as = [&](const std::string& bearer) {
    if (!bearer.empty()) request.headers["authorization"] = "Bearer " + bearer;
    return send(request, stop);
  };
  const std::string first_token = token(stop);
  HttpResponse response = send_as(first_token);
  if (response.status != 401) return response;
  look_for_newer_token(stop);
  const std::string second_token = token(stop);
  return second_token == first_token ? response : send_as(second_token);
}

HttpResponse HubSession::call(const std::string& action, const HttpRequest& request, const Stop& stop) {
  return Retry(*this, action, stop).run(request, [&](HttpRequest next) {
    return send(std::move(next), stop);
  });
}

HttpResponse HubSession::call_with_token(const std::string& action, const HttpRequest& request,
                                         const Stop& stop) {
  return Retry(*this, action, stop).run(request, [&](HttpRequest next) {
    return send_with_token(std::move(next), stop);
  });
}

void HubSession::note_progress() {
  progress_s_ = now_s();
  tracker_.set_trouble("");
}

std::string HubSession::token(const Stop& stop) {
  constexpr double login_check_interval_s = 300;
  const Semaphore::Permit exclusive = token_lock_.acquire(stop);
  if (now_s() >= login_check_s_) {
    token_ = renewed_login(*this, token_, stop);
    login_check_s_ = now_s() + login_check_interval_s;
  }
  return token_;
}

void HubSession::look_for_newer_token(const Stop& stop) {
  if (!settings_.token_file) return;
  const Semaphore::Permit exclusive = token_lock_.acquire(stop);
  if (std::string found = read_token_file(*settings_.token_file); !found.empty()) token_ = std::move(found);
  login_check_s_ = 0;
}

void HubSession::notify_once(const Message& message) {
  const std::scoped_lock lock(mutex_);
  if (notified_.insert(message.text).second) tracker_.notify(message);
}

HttpResponse Retry::run(const HttpRequest& request, const std::function<HttpResponse(HttpRequest)>& attempt) {
  for (;;) {
    HttpResponse response = attempt(adjusted(request));
    if (!is_needed_after(response)) {
      if (failures_ > 0) session_.tracker_.set_trouble("");
      return response;
    }
    wait_after(response);
  }
}

HttpRequest Retry::adjusted(HttpRequest request) const {
  constexpr int max_doublings = 4;
  request.timeout_factor *= 1 << std::min(timeouts_, max_doublings);
  request.replace_if_slow = replacements_ < max_replacements;
  return request;
}

void Retry::wait_after(const HttpResponse& failure) {
  if (failure.network_error == NetworkError::bad_certificate) {
    throw RequestError(
        action_, failure,
        "if the server or a proxy uses a private certificate authority, name it in SSL_CERT_FILE");
  }
  if (failure.network_error == NetworkError::slow) {
    ++session_.retries_;
    ++replacements_;
    return;
  }
  if (failures_ == 0) first_failure_s_ = now_s();
  const double retry_for_s = session_.settings_.retry_for_s;
  const double budget_s =
      session_.was_answered_ ? retry_for_s : std::min(retry_for_s, first_contact_budget_s);
  const double stuck_for_s = now_s() - std::max(first_failure_s_, session_.progress_s_.load());
  if (failures_ + 1 >= min_attempts && stuck_for_s > budget_s) {
    throw RequestError(action_, failure,
                       session_.was_answered_
                           ? fmt::format("gave up after {} without progress", format_duration(stuck_for_s))
                           : "check the network, HF_ENDPOINT and any proxy");
  }
  pause_after(failure);
}

void Retry::pause_after(const HttpResponse& failure) {
  ++session_.retries_;
  ++failures_;
  timeouts_ += failure.network_error == NetworkError::timed_out ? 1 : 0;
  const double wait_s = std::max(requested_wait_s(failure).value_or(0), backoff_s(failures_));
  if (wait_s > max_requested_wait_s) {
    throw RequestError(action_, failure, fmt::format("it asks for a wait of {:.0f} hours", wait_s / 3600));
  }
  report_retry(failure, wait_s);
  sleep_for(wait_s, stop_);
}

// A retry that soon succeeds is not worth a message.
void Retry::report_retry(const HttpResponse& failure, double wait_s) {
  constexpr double noticeable_s = 2;
  const bool is_noticeable = wait_s >= noticeable_s || failure.network_error == NetworkError::timed_out;
  if (is_noticeable || failures_ >= min_attempts) {
    session_.tracker_.set_trouble(RequestError(action_, failure).what());
  }
  if (!is_noticeable) return;
  double last_s = session_.reported_s_;
  if (now_s() - last_s < report_interval_s ||
      !session_.reported_s_.compare_exchange_strong(last_s, now_s())) {
    return;
  }
  session_.tracker_.notify(fmt::format("will try to {} again in {}: {}", action_,
                                       format_duration(std::ceil(wait_s)), explain(failure)));
}

}  // namespace zrun::hub
