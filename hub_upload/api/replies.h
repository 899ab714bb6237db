#pragma once

#include <optional>
#include <string>

#include "core/json.h"
#include "hub_upload/net/http.h"

// What a server's reply means.
namespace zrun::hub {

// Whether the same request may succeed later.
bool is_transient(const HttpResponse& response);

// The wait that the rate-limit headers ask for, or else the text of a 429.
std::optional<double> requested_wait_s(const HttpResponse& response);

// Whether the server's words, in lower case, hold one of these.
bool mentions_any(const HttpResponse& response, std::initializer_list<std::string_view> phrases);

// A colon, the server's words in quotes and the id of the request, as far as there are any.
std::string quote(const HttpResponse& response);

// What went wrong, in the server's words, on one line.
std::string explain(const HttpResponse& response);

// A final answer that is not success.
class Refusal : public Error {
 public:
  // `action` goes after "cannot". `advice` says the way out.
  Refusal(std::string_view action, const HttpResponse& response, std::string_view advice = "");

  // It is about the account or the network, so no other file would fare better.
  bool is_general() const { return is_general_; }

 private:
  bool is_general_;
};

void require_ok(std::string_view action, const HttpResponse& response);

// The body of a successful reply.
Json json_of(std::string_view action, const HttpResponse& response);

Json json_or_null(std::string_view text);

// Null if there is no such member; a default if it has another type. A server's JSON is not ours to rely on.
const Json& member(const Json& object, std::string_view key);
std::string text_member(const Json& object, std::string_view key);
int64_t integer_member(const Json& object, std::string_view key, int64_t fallback);

// The whole of `text` as a number that is not negative.
std::optional<int64_t> parse_count(std::string_view text);

// Not a user's mistake, whatever the reply was.
[[noreturn]] void reject_reply(std::string_view action, std::string_view flaw);

}  // namespace zrun::hub
