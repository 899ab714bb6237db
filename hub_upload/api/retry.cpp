#include "hub_upload/api/retry.h"

#include <cmath>
#include <random>

namespace zrun::hub {
namespace {

constexpr int least_attempts = 3;
constexpr int most_replacements = 2;
constexpr double first_wait_s = 0.2;
constexpr double longest_wait_s = 30;
constexpr double longest_requested_wait_s = 2 * 3600;
// An address that has never answered is more likely wrong than down.
constexpr double first_contact_budget_s = 3;
constexpr double complaint_interval_s = 30;

double backoff_s(int failures) {
  thread_local std::minstd_rand random(std::random_device{}());
  const double full_s = std::min(std::ldexp(first_wait_s, failures - 1), longest_wait_s);
  return std::uniform_real_distribution(full_s / 2, full_s)(random);
}

}  // namespace

HttpResponse Retry::run(const HttpRequest& request, const std::function<HttpResponse(HttpRequest)>& attempt) {
  for (;;) {
    HttpResponse response = attempt(adjusted(request));
    if (!is_needed_after(response)) {
      if (failures_ > 0) link_.board_.set_trouble("");
      return response;
    }
    wait_after(response);
  }
}

HttpRequest Retry::adjusted(HttpRequest request) const {
  constexpr int most_doublings = 4;
  request.patience *= 1 << std::min(silences_, most_doublings);
  request.replace_if_slow = replacements_ < most_replacements;
  return request;
}

void Retry::wait_after(const HttpResponse& failure) {
  if (failure.mishap == Mishap::untrusted) {
    throw Refusal(action_, failure,
                  "if the server or a proxy has a private authority, name it in SSL_CERT_FILE");
  }
  if (failure.mishap == Mishap::slow) {
    ++link_.retries_;
    ++replacements_;
    return;
  }
  if (failures_ == 0) first_failure_s_ = now_s();
  const double retry_for_s = link_.settings_.retry_for_s;
  const double budget_s = link_.was_answered_ ? retry_for_s : std::min(retry_for_s, first_contact_budget_s);
  const double stuck_for_s = now_s() - std::max(first_failure_s_, link_.progress_s_.load());
  if (failures_ + 1 >= least_attempts && stuck_for_s > budget_s) {
    throw Refusal(action_, failure,
                  link_.was_answered_
                      ? fmt::format("gave up after {} without progress", format_duration(stuck_for_s))
                      : "check the network, HF_ENDPOINT and any proxy");
  }
  pause_after(failure);
}

void Retry::pause_after(const HttpResponse& failure) {
  ++link_.retries_;
  ++failures_;
  silences_ += failure.mishap == Mishap::silent ? 1 : 0;
  const double wait_s = std::max(requested_wait_s(failure).value_or(0), backoff_s(failures_));
  if (wait_s > longest_requested_wait_s) {
    throw Refusal(action_, failure, fmt::format("it asks for a wait of {:.0f} hours", wait_s / 3600));
  }
  complain(failure, wait_s);
  sleep_for(wait_s, stop_);
}

// A retry that soon succeeds is not news.
void Retry::complain(const HttpResponse& failure, double wait_s) {
  constexpr double noticeable_s = 2;
  const bool is_noticeable = wait_s >= noticeable_s || failure.mishap == Mishap::silent;
  if (is_noticeable || failures_ >= least_attempts) {
    link_.board_.set_trouble(Refusal(action_, failure).what());
  }
  if (!is_noticeable) return;
  double last_s = link_.complained_s_;
  if (now_s() - last_s < complaint_interval_s ||
      !link_.complained_s_.compare_exchange_strong(last_s, now_s())) {
    return;
  }
  link_.board_.say(fmt::format("will try to {} again in {}: {}", action_, format_duration(std::ceil(wait_s)),
                               explain(failure)));
}

}  // namespace zrun::hub
