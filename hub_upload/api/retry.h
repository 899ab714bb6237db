#pragma once

#include "hub_upload/api/link.h"

namespace zrun::hub {

// The failures of one request.
class Retry {
 public:
  Retry(Link& link, std::string action, Stop stop)
      : link_(link), action_(std::move(action)), stop_(std::move(stop)) {}

  // Whether the response is one for wait_after, and not an answer to act on.
  static bool is_needed_after(const HttpResponse& response) {
    return response.mishap != Mishap::none || is_transient(response);
  }

  // Repeats `attempt` until its answer is final.
  HttpResponse run(const HttpRequest& request, const std::function<HttpResponse(HttpRequest)>& attempt);

  // Waits before the next attempt, or throws if the budget is spent.
  void wait_after(const HttpResponse& failure);

  // Only waits, for a caller that counts attempts itself.
  void pause_after(const HttpResponse& failure);

  // Gives the next attempt more time where the last ones ran out of it.
  HttpRequest adjusted(HttpRequest request) const;

 private:
  void complain(const HttpResponse& failure, double wait_s);

  Link& link_;
  std::string action_;
  Stop stop_;
  int failures_ = 0;
  int silences_ = 0;
  int replacements_ = 0;
  double first_failure_s_ = 0;
};

}  // namespace zrun::hub
