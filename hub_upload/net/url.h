#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace zrun::hub {

// Everything but ASCII letters, digits and "-._~" becomes %XX.
std::string percent_encode(std::string_view text);
// The same, but slashes stay.
std::string percent_encode_path(std::string_view path);

// SCHEME://HOST:PORT in lower case, or nothing unless `url` is a valid HTTP or HTTPS address.
std::optional<std::string> origin_of(const std::string& url);

// The part of an address that may be shown: the rest can hold a signature.
std::string host_of(const std::string& url);

// Where `reference`, which may be relative, leads from `base`.
std::optional<std::string> resolve_url(const std::string& base, const std::string& reference);

}  // namespace zrun::hub
