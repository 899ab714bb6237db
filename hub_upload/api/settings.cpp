#include "hub_upload/api/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "core/shared_library.h"
#include "core/text.h"
#include "core/text_file.h"
#include "hub_upload/api/replies.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

constexpr int64_t max_token_bytes = 64 * kibi;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

Path home_folder() {
  if (std::string home = variable("HOME"); !home.empty()) return home;
  passwd entry{};
  std::vector<char> texts(64 * kibi);
  passwd* user = nullptr;
  ::getpwuid_r(::getuid(), &entry, texts.data(), texts.size(), &user);
  return user == nullptr ? "/" : user->pw_dir;
}

// No shell expands a container's environment variables, so they can still contain "~".
Path path_variable(const char* name, const Path& fallback) {
  const std::string value = variable(name);
  if (value == "~" || value.starts_with("~/")) return home_folder().string() + value.substr(1);
  return value.empty() ? fallback : Path(value);
}

// The error never quotes the text, which may be almost a valid token.
std::string clean_token(std::string text, const std::string& origin) {
  std::erase_if(text, [](char character) { return character == '\r' || character == '\n'; });
  const std::string_view token = trim(text);
  if (std::ranges::any_of(token, [](char character) { return character <= ' ' || character > '~'; })) {
    throw InputError("the token in {} contains a space or a non-ASCII character; copy it again", origin);
  }
  return std::string(token);
}

void find_token(HubSettings& settings, const Path& hf_home) {
  for (const char* name : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    settings.token = clean_token(variable(name), name);
    settings.token_origin = name;
    if (!settings.token.empty()) return;
  }
  const Path file = path_variable("HF_TOKEN_PATH", hf_home / "token");
  settings.token_file = file;
  settings.token = read_token_file(file);
  settings.token_origin = file.string();
}

std::string checked_endpoint(std::string_view text, std::string_view origin) {
  const std::string endpoint(text.substr(0, text.find_last_not_of('/') + 1));
  if (endpoint.find_first_of("@?#") != std::string::npos) {
    throw InputError("{} must have no password or query in it; a token goes in HF_TOKEN", origin);
  }
  if (!origin_of(endpoint)) {
    throw InputError("{} must be an address such as https://huggingface.co, not {}", origin, in_quotes(text));
  }
  return endpoint;
}

std::string find_ca_file() {
  for (const char* name : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
    if (std::string file = variable(name); !file.empty()) return file;
  }
  // A packaged libcurl has its own CA bundle, which lacks the authorities added to this machine.
  if (const std::optional<Path> file = system_ca_file("/")) return *file;
  // The libcurl in the archive and the wheel would look for its bundle at its original install path.
  return find_installed("cacert.pem").value_or("");
}

}  // namespace

std::optional<Path> system_ca_file(const Path& root) {
  for (const char* file : {"etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt",
                           "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "etc/ssl/ca-bundle.pem"}) {
    if (local_files().exists(root / file)) return root / file;
  }
  return std::nullopt;
}

bool is_switched_on(const char* variable_name) {
  const std::string value = to_lower_ascii(variable(variable_name));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string read_token_file(const Path& path) {
  if (!local_files().exists(path)) return "";
  return clean_token(read_text_file(path, max_token_bytes), path.string());
}

HubSettings HubSettings::from_environment(const std::string& endpoint, const std::string& token) {
  HubSettings settings;
  if (!endpoint.empty()) {
    settings.endpoint = checked_endpoint(trim(endpoint), "the endpoint");
  } else if (const std::string address = variable("HF_ENDPOINT"); !address.empty()) {
    settings.endpoint = checked_endpoint(trim(address), "HF_ENDPOINT");
  }
  const Path caches = path_variable("XDG_CACHE_HOME", home_folder() / ".cache");
  const Path hf_home = path_variable("HF_HOME", caches / "huggingface");
  if (token.empty()) {
    find_token(settings, hf_home);
  } else {
    settings.token_origin = "the upload's options";
    settings.token = clean_token(token, settings.token_origin);
  }
  if (std::string id = variable("HF_DEVICE_CODE_OAUTH_CLIENT_ID"); !id.empty()) {
    settings.oauth_client_id = std::move(id);
  }
  settings.send_token_to_read = !is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
  settings.offline =
      is_switched_on(variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE");
  settings.xet_disabled = is_switched_on("HF_HUB_DISABLE_XET");
  settings.cache_folder =
      path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", hf_home / "hub"));
  settings.journal_folder = path_variable("XDG_STATE_HOME", home_folder() / ".local/state") / "zrun/uploads";
  if (const int64_t seconds = parse_count(variable("HF_HUB_DOWNLOAD_TIMEOUT")).value_or(0); seconds > 0) {
    settings.download_idle_timeout_s = static_cast<double>(seconds);
  }
  settings.network.ca_file = find_ca_file();
  settings.network.ca_folder = variable("SSL_CERT_DIR");
  return settings;
}

}  // namespace zrun::hub
