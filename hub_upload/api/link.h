#pragma once

#include <atomic>
#include <limits>
#include <mutex>
#include <set>

#include "hub_upload/api/progress_board.h"
#include "hub_upload/api/replies.h"
#include "hub_upload/api/settings.h"
#include "hub_upload/net/connection_pool.h"

namespace zrun::hub {

// For a request on which the server works before it answers.
constexpr double slow_reply_patience = 10;

// All that the threads of one transfer share of the network: connections, the token and the retry budget.
class Link {
 public:
  Link(HubSettings settings, ProgressBoard& board);

  const HubSettings& settings() const { return settings_; }
  ProgressBoard& board() { return board_; }
  ConnectionPool& pool() { return pool_; }
  int64_t moved_bytes() const { return http_.moved_bytes(); }
  int64_t retries() const { return retries_; }

  bool is_hub_address(const std::string& url) const;

  // One attempt, through any redirects. An Authorization header stays with the origin that it was meant for.
  HttpResponse send(HttpRequest request, const Stop& stop);
  // The same with the user's token, if the address is the Hub's own.
  HttpResponse send_with_token(HttpRequest request, const Stop& stop);

  // Both again and again, until the answer is final.
  HttpResponse call(const std::string& action, const HttpRequest& request, const Stop& stop);
  HttpResponse call_with_token(const std::string& action, const HttpRequest& request, const Stop& stop);

  // Renews the budget of every request that is failing.
  void note_progress();

  void say_once(const Message& message);

 private:
  friend class Retry;
  std::string token(const Stop& stop);
  void look_for_newer_token(const Stop& stop);

  HubSettings settings_;
  ProgressBoard& board_;
  ConnectionPool pool_;
  HttpClient http_;
  std::mutex mutex_;
  Gate token_gate_{
      1};  // Guards the next two. Renewing a login takes a request, so the wait must be stoppable.
  std::string token_;
  double login_check_s_ = 0;
  std::set<std::string> said_;
  std::atomic<bool> was_answered_ = false;
  std::atomic<double> progress_s_ = 0;
  std::atomic<double> complained_s_ = -std::numeric_limits<double>::infinity();
  std::atomic<int64_t> retries_ = 0;
};

}  // namespace zrun::hub
