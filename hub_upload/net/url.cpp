#include "hub_upload/net/url.h"

#include <curl/curl.h>
#include <fmt/format.h>

#include <memory>

#include "core/text.h"

namespace zrun::hub {
namespace {

class ParsedUrl {
 public:
  // A second call is resolved relative to the first.
  bool set(const std::string& url) {
    return url.find('\0') == std::string::npos &&
           curl_url_set(handle_.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
  }

  std::string get(CURLUPart part, unsigned flags = 0) const {
    char* text = nullptr;
    curl_url_get(handle_.get(), part, &text, flags);
    const std::unique_ptr<char, void (*)(void*)> owned(text, curl_free);
    return owned ? owned.get() : "";
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> handle_{curl_url(), curl_url_cleanup};
};

std::string encode_all_but(std::string_view kept_marks, std::string_view text) {
  std::string encoded;
  for (const char character : text) {
    const bool kept = (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z') ||
                      (character >= '0' && character <= '9') ||
                      kept_marks.find(character) != std::string_view::npos;
    encoded +=
        kept ? std::string(1, character) : fmt::format("%{:02X}", static_cast<unsigned char>(character));
  }
  return encoded;
}

}  // namespace

std::string percent_encode(std::string_view text) { return encode_all_but("-._~", text); }

std::string percent_encode_path(std::string_view path) { return encode_all_but("-._~/", path); }

std::optional<std::string> origin_of(const std::string& url) {
  ParsedUrl parsed;
  if (!parsed.set(url)) return std::nullopt;
  const std::string scheme = parsed.get(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return std::nullopt;
  return to_lower_ascii(fmt::format("{}://{}:{}", scheme, parsed.get(CURLUPART_HOST),
                                    parsed.get(CURLUPART_PORT, CURLU_DEFAULT_PORT)));
}

std::string host_of(const std::string& url) {
  ParsedUrl parsed;
  if (!parsed.set(url)) return "the server";
  const std::string port = parsed.get(CURLUPART_PORT);
  return parsed.get(CURLUPART_HOST) + (port.empty() ? "" : ":" + port);
}

std::optional<std::string> resolve_url(const std::string& base, const std::string& reference) {
  if (origin_of(reference)) return reference;  // Unchanged, because a signature covers its exact text.
  ParsedUrl parsed;
  if (!parsed.set(base) || !parsed.set(reference)) return std::nullopt;
  std::string url = parsed.get(CURLUPART_URL);
  return origin_of(url) ? std::optional(std::move(url)) : std::nullopt;
}

}  // namespace zrun::hub
