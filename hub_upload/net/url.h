#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace zrun::hub {

// Everything but ASCII letters, digits and "-._~" becomes %XX.
std::string percent_encode(std::string_view text);
// Like percent_encode, but keeps slashes.
std::string percent_encode_path(std::string_view path);

// SCHEME://HOST:PORT in lower case, or nothing unless `url` is a valid HTTP or HTTPS address.
std::optional<std::string> origin_of(const std::string& url);

// Returns the host and port, which are safe to show. The rest of a URL can hold a signature.
std::string host_of(const std::string& url);

// Resolves `reference`, which may be relative, against `base`.
std::optional<std::string> resolve_url(const std::string& base, const std::string& reference);

}  // namespace zrun::hub
