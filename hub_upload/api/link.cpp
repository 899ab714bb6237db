#include "hub_upload/api/link.h"

#include "hub_upload/api/login.h"
#include "hub_upload/api/retry.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

constexpr int most_redirects = 10;

bool should_follow(const HttpRequest& request, const HttpResponse& response) {
  const bool keeps_method = response.status == 307 || response.status == 308;
  const bool only_reads = request.method == "GET" || request.method == "HEAD";
  return response.mishap == Mishap::none && response.headers.contains("location") &&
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

// Error texts are shown, and a server may quote the credential that it refuses.
void hide_credential(const HttpRequest& request, HttpResponse& response) {
  const auto header = request.headers.find("authorization");
  if (header == request.headers.end() || response.ok()) return;
  const std::string secret = header->second.substr(header->second.find(' ') + 1);
  constexpr size_t shortest_secret = 6;  // A shorter one is a placeholder, and occurs in ordinary words.
  if (secret.size() < shortest_secret) return;
  const auto hide = [&](std::string& text) {
    for (size_t at = text.find(secret); at != std::string::npos; at = text.find(secret, at + 1)) {
      text.replace(at, secret.size(), "***");
    }
  };
  hide(response.body);
  for (auto& [name, value] : response.headers) {
    if (name != "location") hide(value);
  }
}

}  // namespace

Link::Link(HubSettings settings, ProgressBoard& board)
    : settings_(std::move(settings)),
      board_(board),
      pool_(settings_.most_connections, [this] { return http_.moved_bytes(); }),
      http_(settings_.network, [this] { return pool_.has_queue(); }),
      token_(settings_.token) {
  if (settings_.offline) {
    throw InputError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids requests to the Hub; unset it");
  }
}

bool Link::is_hub_address(const std::string& url) const {
  return origin_of(url) == origin_of(settings_.endpoint);
}

HttpResponse Link::send(HttpRequest request, const Stop& stop) {
  for (int redirects = 0; redirects <= most_redirects; ++redirects) {
    HttpResponse response = http_.perform(request, stop);
    hide_credential(request, response);
    if (response.mishap == Mishap::none) was_answered_ = true;
    if (const std::string warning = response.header("x-hf-warning"); !warning.empty()) {
      say_once(zrun::warning("the Hub says: {}", printable_line(warning)));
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
                          response.mishap == Mishap::silent);
    }
    return response;
  }
  throw SystemError("{} redirects more than {} times", host_of(request.url), most_redirects);
}

HttpResponse Link::send_with_token(HttpRequest request, const Stop& stop) {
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

HttpResponse Link::call(const std::string& action, const HttpRequest& request, const Stop& stop) {
  return Retry(*this, action, stop).run(request, [&](HttpRequest next) {
    return send(std::move(next), stop);
  });
}

HttpResponse Link::call_with_token(const std::string& action, const HttpRequest& request, const Stop& stop) {
  return Retry(*this, action, stop).run(request, [&](HttpRequest next) {
    return send_with_token(std::move(next), stop);
  });
}

void Link::note_progress() {
  progress_s_ = now_s();
  board_.set_trouble("");
}

std::string Link::token(const Stop& stop) {
  constexpr double login_check_interval_s = 300;
  const Gate::Pass alone = token_gate_.enter(stop);
  if (now_s() >= login_check_s_) {
    token_ = renewed_login(*this, token_, stop);
    login_check_s_ = now_s() + login_check_interval_s;
  }
  return token_;
}

void Link::look_for_newer_token(const Stop& stop) {
  if (!settings_.token_file) return;
  const Gate::Pass alone = token_gate_.enter(stop);
  if (std::string found = read_token_file(*settings_.token_file); !found.empty()) token_ = std::move(found);
  login_check_s_ = 0;
}

void Link::say_once(const Message& message) {
  const std::scoped_lock lock(mutex_);
  if (said_.insert(message.text).second) board_.say(message);
}

}  // namespace zrun::hub
