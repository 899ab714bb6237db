#include "hub_upload/api/replies.h"

#include <curl/curl.h>

#include <ctime>
#include <sstream>

#include "core/text.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

std::string_view between(std::string_view text, std::string_view opening, std::string_view closers) {
  const size_t start = text.find(opening);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + opening.size());
  return text.substr(0, text.find_first_of(closers));
}

std::string server_message(const HttpResponse& response) {
  const Json body = json_or_null(response.body);
  std::string message = text_member(body, "error");
  const auto add_each_of = [&](const Json& errors) {
    if (!errors.is_array()) return;
    for (const Json& error : errors) {
      message += message.empty() ? "" : "; ";
      message += error.is_string() ? error.get<std::string>() : text_member(error, "message");
    }
  };
  add_each_of(member(body, "error"));
  if (message.empty()) message = text_member(body, "message");
  add_each_of(member(body, "errors"));
  if (message.empty()) message = response.header("x-error-message");
  if (!message.empty()) return message;
  if (const std::string_view code = between(response.body, "<Code>", "<"); !code.empty()) {
    return fmt::format("{}: {}", code, between(response.body, "<Message>", "<"));
  }
  const std::string_view text = trim(response.body);
  return std::string(text.starts_with('<') ? between(text, "<title>", "<") : text);
}

// A server may quote the request's URL, whose query can hold a signature.
std::string without_queries(std::string text) {
  for (size_t start = text.find("://"); start != std::string::npos; start = text.find("://", start + 1)) {
    const size_t end = std::min(text.find_first_of(" \n\"'", start), text.size());
    if (const size_t query = text.find('?', start); query < end) text.erase(query, end - query);
  }
  return text;
}

// The commit rate limit is not in the headers, only in the message: "retry this action in about 1 hour".
std::optional<double> wait_from_message_s(const HttpResponse& response) {
  constexpr double wait_for_hourly_limit_s = 300;
  if (response.status != 429) return std::nullopt;
  const std::string message = to_lower_ascii(server_message(response));
  std::istringstream rest(
      message.substr(std::min({message.find("retry"), message.find("try again"), message.size()})));
  std::string before;
  for (std::string word; rest >> word; before = word) {
    const std::optional<int64_t> count = before == "a" || before == "an" ? 1 : parse_count(before);
    for (const auto& [unit, seconds] : {std::pair{"second", 1.0}, {"minute", 60.0}, {"hour", 3600.0}}) {
      if (count && word.starts_with(unit)) return static_cast<double>(*count) * seconds;
    }
  }
  return message.find("per hour") == std::string::npos ? std::nullopt
                                                       : std::optional(wait_for_hourly_limit_s);
}

ExitStatus status_for(const HttpResponse& response) {
  if (is_transient(response)) return ExitStatus::try_again;
  return response.status == 401 || response.status == 404 ? ExitStatus::bad_input : ExitStatus::failed;
}

}  // namespace

Json json_or_null(std::string_view text) {
  try {
    return parse_json(text, "reply");
  } catch (const InputError&) {
    return nullptr;
  }
}

bool is_transient(const HttpResponse& response) {
  if (response.network_error != NetworkError::none) {
    return response.network_error != NetworkError::bad_certificate;
  }
  const auto says = [&](std::string_view message) {
    return response.body.find(message) != std::string::npos;
  };
  switch (response.status) {
    case 400: return says("<Code>RequestTimeout<");
    case 409: return says("another conflicting operation is in progress");
    case 408:
    case 429: return true;
    case 501:  // Not implemented.
    case 507:  // Insufficient storage.
      return false;
    default: return response.status >= 500;
  }
}

std::optional<int64_t> parse_count(std::string_view text) {
  const std::optional<int64_t> count = parse_number<int64_t>(text);
  return count >= 0 ? count : std::nullopt;
}

std::optional<double> requested_wait_s(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase(limit, ' ');
  // There may be several policies, of which one is used up.
  if (const size_t used_up = limit.find(";r=0;"); used_up != std::string::npos) {
    const std::optional<int64_t> seconds = parse_count(between(limit.substr(used_up), ";t=", ";,"));
    if (seconds) return static_cast<double>(*seconds) + 1;
  }
  const std::string retry_after = response.header("retry-after");
  if (const std::optional<int64_t> seconds = parse_count(retry_after)) return static_cast<double>(*seconds);
  const time_t date = curl_getdate(retry_after.c_str(), nullptr);
  return date < 0 ? wait_from_message_s(response)
                  : std::optional(std::max(std::difftime(date, std::time(nullptr)), 0.0));
}

bool mentions_any(const HttpResponse& response, std::initializer_list<std::string_view> phrases) {
  const std::string message = to_lower_ascii(server_message(response));
  return std::ranges::any_of(
      phrases, [&](std::string_view phrase) { return message.find(phrase) != std::string::npos; });
}

std::string quote(const HttpResponse& response) {
  constexpr size_t max_bytes = 600;
  std::string message = server_message(response);
  message.resize(character_start(message, std::min(message.size(), max_bytes)));
  std::string text = message.empty() ? "" : fmt::format(": \"{}\"", without_queries(message));
  if (const std::string id = response.header("x-request-id"); !id.empty()) text += " (request " + id + ")";
  return printable_line(text);
}

std::string explain(const HttpResponse& response) {
  if (response.network_error != NetworkError::none) {
    return fmt::format("the connection to {} failed: {}", host_of(response.url), response.network_error_text);
  }
  const std::string code = printable_line(response.header("x-error-code"));
  return fmt::format("{} answered {}{}{}{}", host_of(response.url), response.status, code.empty() ? "" : " ",
                     code, quote(response));
}

RequestError::RequestError(std::string_view action, const HttpResponse& response, std::string_view advice)
    : Error(status_for(response),
            fmt::format("cannot {}: {}{}{}", action, explain(response), advice.empty() ? "" : "; ", advice)),
      affects_all_files_(response.network_error != NetworkError::none ||
                         (response.status >= 401 && response.status <= 403)) {}

void require_ok(std::string_view action, const HttpResponse& response) {
  if (!response.ok()) throw RequestError(action, response);
}

Json json_of(std::string_view action, const HttpResponse& response) {
  require_ok(action, response);
  Json body = json_or_null(response.body);
  if (body.is_null()) throw_bad_reply(action, "is not JSON");
  return body;
}

const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

std::string text_member(const Json& object, std::string_view key) {
  const Json& value = member(object, key);
  return value.is_string() ? value.get<std::string>() : "";
}

int64_t integer_member(const Json& object, std::string_view key, int64_t fallback) {
  const Json& value = member(object, key);
  return value.is_number_integer() ? value.get<int64_t>() : fallback;
}

void throw_bad_reply(std::string_view action, std::string_view problem) {
  throw SystemError("cannot {}: the server's reply {}; check HF_ENDPOINT and any proxy", action, problem);
}

}  // namespace zrun::hub
