#pragma once

#include <optional>
#include <string>

#include "core/json.h"
#include "hub_upload/net/http.h"

// Interprets a server's replies.
namespace zrun::hub {

// Whether the same request may succeed later.
bool is_transient(const HttpResponse& response);

// The wait that the rate-limit headers request or, failing that, the message of a 429 reply.
std::optional<double> requested_wait_s(const HttpResponse& response);

// Whether the server's error message contains one of these lower-case phrases.
bool mentions_any(const HttpResponse& response, std::initializer_list<std::string_view> phrases);

// Formats a colon, the server's message in quotes and the request id, omitting whatever is missing.
std::string quote(const HttpResponse& response);

// Describes the failure on one line, and quotes the server.
std::string explain(const HttpResponse& response);

// A request has failed and will not be retried.
class RequestError : public Error {
 public:
  // The message is "cannot ACTION: CAUSE; ADVICE".
  RequestError(std::string_view action, const HttpResponse& response, std::string_view advice = "");

  // True for an error of the account or the network, which every other file would get too.
  bool affects_all_files() const { return affects_all_files_; }

 private:
  bool affects_all_files_;
};

void require_ok(std::string_view action, const HttpResponse& response);

// The body of a successful reply.
Json json_of(std::string_view action, const HttpResponse& response);

Json json_or_null(std::string_view text);

// These tolerate malformed replies: a missing member, or one of another type, gives null or a default.
const Json& member(const Json& object, std::string_view key);
std::string text_member(const Json& object, std::string_view key);
int64_t integer_member(const Json& object, std::string_view key, int64_t fallback);

// Parses all of `text` as a non-negative integer.
std::optional<int64_t> parse_count(std::string_view text);

// Throws a SystemError, because a malformed reply is never an error in the user's input.
[[noreturn]] void throw_bad_reply(std::string_view action, std::string_view problem);

}  // namespace zrun::hub
