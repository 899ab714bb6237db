#include "hub_upload/up/xet_store.h"

#include <ctime>
#include <ranges>

#include "hub_upload/api/hub_session.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

const std::string access_action = "get a Xet token";
constexpr int max_head_attempts = 4;
constexpr int max_unanswered_heads = 3;

std::string xorb_path(const xet::Hash& hash) { return "/v1/xorbs/default/" + xet::to_text(hash); }

// If a new token seems to have expired already, the local clock is wrong, and only a 401 renews the token.
double seconds_until_renewal(int64_t expiry) {
  constexpr double margin_s = 30;
  const auto lifetime_s = static_cast<double>(expiry) - static_cast<double>(std::time(nullptr));
  if (lifetime_s <= 0) return std::numeric_limits<double>::infinity();
  return std::max(lifetime_s - margin_s, lifetime_s / 2);
}

// The v2 API answers 200 at once and streams its result later. This converts that result to a v1 status.
HttpResponse with_result_as_status(HttpResponse response) {
  if (!response.ok()) return response;
  for (const auto progress : std::views::split(response.body, '\n')) {
    const Json event = json_or_null({progress.begin(), progress.end()});
    if (text_member(event, "type") == "result") return response;
    if (text_member(event, "type") != "error") continue;
    response.status = member(event, "retryable") == true ? 503 : 400;
    response.body = text_member(event, "message");
    return response;
  }
  return {.url = response.url,
          .network_error = NetworkError::broken,
          .network_error_text = "the reply ended without a result"};
}

}  // namespace

bool is_unknown_call(const HttpResponse& response) {
  return response.status == 404 || response.status == 405 || response.status == 501;
}

HttpResponse XetStore::request_access(const Stop& stop) {
  HttpResponse response =
      session_.call_with_token(access_action, {.url = destination_.write_url("xet-write-token")}, stop);
  if (!response.ok()) return response;
  const Json body = json_of(access_action, response);
  Access granted{.url = text_member(body, "casUrl"),
                 .token = text_member(body, "accessToken"),
                 .renew_at_s = now_s() + seconds_until_renewal(integer_member(body, "exp", 0))};
  if (!origin_of(granted.url) || granted.token.empty()) {
    throw_bad_reply(access_action, "has no address or token");
  }
  if (granted.url.ends_with('/')) granted.url.pop_back();
  access_ = std::move(granted);
  return response;
}

XetStore::Access XetStore::access(const Stop& stop, const std::string& refused_token) {
  const Semaphore::Permit exclusive = access_lock_.acquire(stop);
  if (access_.token == refused_token || now_s() >= access_.renew_at_s) {
    require_ok(access_action, request_access(stop));
  }
  return access_;
}

std::optional<std::string> XetStore::why_not_offered(const Stop& stop) {
  const Semaphore::Permit exclusive = access_lock_.acquire(stop);
  const HttpResponse response = request_access(stop);
  if (is_unknown_call(response)) return host_of(response.url) + " does not offer Xet";
  require_ok(access_action, response);
  return std::nullopt;
}

std::optional<std::string> XetStore::why_not_reachable(const Stop& stop) {
  const HttpResponse response = head_xorb({}, stop, 1.0 / max_head_attempts);
  return response.network_error == NetworkError::none ? std::nullopt : std::optional(explain(response));
}

HttpResponse XetStore::send(const HttpRequest& request, const Stop& stop) {
  // A slow request can outlive a new token too.
  constexpr int max_renewals = 3;
  Access granted = access(stop);
  for (int renewals = 0;; ++renewals) {
    HttpRequest signed_request = request;
    signed_request.url = granted.url + request.url;
    signed_request.headers["authorization"] = "Bearer " + granted.token;
    HttpResponse response = session_.send(std::move(signed_request), stop);
    if (response.status != 401 || renewals == max_renewals) return response;
    granted = access(stop, granted.token);
  }
}

HttpResponse XetStore::head_xorb(const xet::Hash& xorb, const Stop& stop, double timeout_factor) {
  const HttpRequest request{.method = "HEAD", .url = xorb_path(xorb), .timeout_factor = timeout_factor};
  Retry retry(session_, "ask what the Hub has", stop);
  for (int attempts = 1;; ++attempts) {
    HttpResponse response = send(request, stop);
    if (!is_transient(response) || attempts == max_head_attempts) return response;
    retry.pause_after(response);
  }
}

bool XetStore::has_xorb(const xet::Hash& hash, const Stop& stop) {
  if (unanswered_heads_ >= max_unanswered_heads) return false;
  const HttpResponse response = head_xorb(hash, stop);
  if (response.ok() || response.status == 404) {
    unanswered_heads_ = 0;
  } else if (response.network_error == NetworkError::none) {  // An outage says nothing about the store.
    ++unanswered_heads_;
  }
  return response.ok();
}

HttpResponse XetStore::call(const std::string& action, const HttpRequest& request, const Stop& stop) {
  return Retry(session_, action, stop).run(request, [&](const HttpRequest& next) {
    return send(next, stop);
  });
}

bool XetStore::may_send_to(const std::string& url, const Stop& stop) {
  const std::optional<std::string> origin = origin_of(url);
  return origin &&
         (origin->starts_with("https:") || origin_of(access(stop).url).value_or("").starts_with("http:"));
}

std::optional<XetStore::ShardRejection> XetStore::post_shard(const std::string& action, std::string_view body,
                                                             const Stop& stop) {
  const HttpRequest request{.method = "POST",
                            .headers = {{"content-type", "application/octet-stream"}},
                            .body = borrowed_body(bytes_of(body)),
                            .reply_timeout_factor = slow_reply_timeout_factor};
  const HttpResponse response = Retry(session_, action, stop).run(request, [&](HttpRequest next) {
    if (takes_v2_shards_) {
      next.url = "/v2/shards";
      HttpResponse newer = send(next, stop);
      if (!is_unknown_call(newer)) return with_result_as_status(std::move(newer));
      takes_v2_shards_ = false;
    }
    next.url = "/v1/shards";
    return send(next, stop);
  });
  if (is_unknown_call(response)) throw XetUnavailable(response);
  if (response.status == 400) {
    return ShardRejection{"the Xet store refused the file's list of chunks" + quote(response),
                          mentions_any(response, {"xorb", "missing", "not found"})};
  }
  require_ok(action, response);
  session_.note_progress();
  return std::nullopt;
}

}  // namespace zrun::hub
