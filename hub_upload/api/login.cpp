#include "hub_upload/api/hub_session.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <unistd.h>

#include <boost/property_tree/ini_parser.hpp>
#include <ctime>
#include <sstream>

#include "core/file_lock.h"
#include "core/text_file.h"
#include "hub_upload/api/digests.h"
#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

using Ini = boost::property_tree::ptree;

constexpr std::string_view lasting_token_advice =
    "run 'hf auth login' again, or set HF_TOKEN to an access token, which does not expire";

Path logins_path(const Path& token_file) { return token_file.parent_path() / "stored_tokens"; }

// An unreadable file counts as having no logins, so the token stays as it is.
Ini read_logins(const Path& token_file) {
  Ini logins;
  try {
    std::istringstream text(read_text_file(logins_path(token_file), mebi));
    boost::property_tree::read_ini(text, logins);
  } catch (const std::runtime_error&) {  // Ours, or Boost's.
    return {};
  }
  return logins;
}

Ini* login_with(Ini& logins, const std::string& token) {
  for (auto& [name, login] : logins) {
    if (login.get("hf_token", "") == token) return &login;
  }
  return nullptr;
}

std::optional<int64_t> expiry_of(const Ini* login) {
  return login == nullptr ? std::nullopt : parse_count(login->get("expires_at", ""));
}

// An OAuth token is a JSON web token, whose middle part holds its expiry time.
std::optional<int64_t> expiry_inside(const std::string& token) {
  const size_t start = token.find('.') + 1;
  if (!token.starts_with("hf_oauth_") || start == 0) return std::nullopt;
  const Json claims = json_or_null(from_base64_url(token.substr(start, token.find('.', start) - start)));
  const int64_t expiry = integer_member(claims, "exp", -1);
  return expiry < 0 ? std::nullopt : std::optional(expiry);
}

// Renewing may invalidate the old refresh token, so it is attempted only if the new one can be saved.
bool is_renewable(const Ini* login, const Path& token_file) {
  return expiry_of(login) && !login->get("refresh_token", "").empty() &&
         ::access(std::filesystem::absolute(token_file).parent_path().c_str(), W_OK) == 0;
}

bool is_due(const Ini* login, const Path& token_file) {
  return is_renewable(login, token_file) &&
         expiry_of(login).value_or(0) - std::time(nullptr) < login_renewal_margin_s;
}

void replace_secret(const Path& path, std::string_view text) {
  std::error_code missing;
  const Path target = std::filesystem::weakly_canonical(path, missing);
  const Path draft = target.string() + ".zrun-draft";
  local_files().remove_all(draft);
  if (!Descriptor::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0600)) {
    throw SystemError("cannot write {}: {}", draft.string(), std::generic_category().message(errno));
  }
  write_file(local_files(), draft, text);
  local_files().rename(draft, target);
}

// The reply is never quoted, because it may repeat the refresh token. The request cannot be stopped, because
// the old refresh token may already be invalid.
std::string exchange_refresh_token(HubSession& session, Ini& login) {
  const HubSettings& settings = session.settings();
  const HttpResponse response =
      session.send({.method = "POST",
                    .url = settings.endpoint + "/oauth/token",
                    .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                    .body = text_body(fmt::format("grant_type=refresh_token&refresh_token={}&client_id={}",
                                                  percent_encode(login.get("refresh_token", "")),
                                                  percent_encode(settings.oauth_client_id))),
                    .stays_on_origin = true,
                    .idempotent = false},
                   {});
  if (response.network_error != NetworkError::none) throw SystemError("{}", explain(response));
  const Json reply = json_or_null(response.body);
  const auto is_word = [](const std::string& text) {
    return !text.empty() &&
           std::ranges::all_of(text, [](char character) { return character > ' ' && character <= '~'; });
  };
  std::string token = text_member(reply, "access_token");
  if (!response.ok() || !is_word(token)) {
    throw SystemError("{} answered {} without a token", host_of(response.url), response.status);
  }
  login.put("hf_token", token);
  if (const std::string next = text_member(reply, "refresh_token"); is_word(next)) {
    login.put("refresh_token", next);
  }
  login.erase("expires_at");
  if (const int64_t lifetime_s = integer_member(reply, "expires_in", 0); lifetime_s > 0) {
    login.put("expires_at", std::to_string(std::time(nullptr) + std::min<int64_t>(lifetime_s, INT32_MAX)));
  }
  return token;
}

// The official client takes the same lock, because two concurrent renewals would invalidate each other.
FileLock lock_logins(const Path& token_file, const Stop& stop) {
  constexpr double timeout_s = 30;
  const Path path = logins_path(token_file).string() + ".lock";
  for (const double deadline_s = now_s() + timeout_s; now_s() < deadline_s; sleep_for(0.1, stop)) {
    if (std::optional<FileLock> lock = FileLock::try_for(path)) return std::move(*lock);
  }
  throw SystemError("another program holds {}", path.string());
}

}  // namespace

std::string renewed_login(HubSession& session, const std::string& token, const Stop& stop) {
  const Path file = session.settings().token_file.value_or("");
  if (file.empty() || token.empty()) return token;
  Ini logins = read_logins(file);
  if (!is_due(login_with(logins, token), file)) return token;
  std::string renewed = token;
  try {
    const FileLock lock = lock_logins(file, stop);
    logins = read_logins(file);
    Ini* const login = login_with(logins, token);
    if (!is_due(login, file)) return read_token_file(file);  // Another process has renewed it.
    renewed = exchange_refresh_token(session, *login);
    std::ostringstream text;
    boost::property_tree::write_ini(text, logins);
    replace_secret(logins_path(file), text.str());
    // The user may have switched accounts.
    if (read_token_file(file) == token) replace_secret(file, renewed);
    session.notify_once(note("renewed the login in {}", file.string()));
  } catch (const Error& error) {
    throw_if_stopped(stop);
    session.notify_once(
        warning("the login in {} has expired or expires within a day, and cannot be renewed: {}; {}",
                file.string(), error.what(), lasting_token_advice));
  }
  return renewed;
}

void warn_of_expiring_login(HubSession& session, int64_t horizon_s) {
  const HubSettings& settings = session.settings();
  std::optional<int64_t> expiry = expiry_inside(settings.token);
  if (settings.token_file) {
    const std::string token = read_token_file(*settings.token_file);
    Ini logins = read_logins(*settings.token_file);
    const Ini* const login = login_with(logins, token);
    if (is_renewable(login, *settings.token_file)) return;
    expiry = expiry_of(login) ? expiry_of(login) : expiry_inside(token);
  }
  if (!expiry || *expiry - std::time(nullptr) > horizon_s) return;
  session.notify_once(warning("the login in {} ends at {:%F %R} UTC and cannot be renewed from here; {}",
                              settings.token_origin, fmt::gmtime(*expiry), lasting_token_advice));
}

}  // namespace zrun::hub
