#pragma once

#include <zrun/upload.h>

#include <optional>
#include <string>

#include "core/file_system.h"
#include "hub_upload/net/http_client.h"

namespace zrun::hub {

// The limits of the user's options.
constexpr int connections_limit = 64;
constexpr double min_timeout_s = 0.1;
constexpr double max_wait_s = 1e7;
constexpr double min_rate_limit = 1e3;  // Bytes per second.
constexpr double max_rate_limit = 1e12;

// How to reach a Hub, for both uploads and downloads.
struct HubSettings {
  // Reads the official client's environment variables and token file, with the same defaults. A non-empty
  // argument overrides its variable.
  static HubSettings from_environment(const std::string& endpoint = "", const std::string& token = "");

  std::string endpoint = "https://huggingface.co";
  std::string token;  // Empty for none.
  // Where the token came from, for messages: a variable, or `token_file`.
  std::string token_origin;
  // It is read again after a 401, because the official client renews tokens in it.
  std::optional<Path> token_file;
  // A login can be renewed only with the client id that created it, that of `hf auth login`. It is not
  // secret.
  std::string oauth_client_id = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";
  bool send_token_to_read = true;
  bool offline = false;
  bool xet_disabled = false;
  Path cache_folder;
  Path journal_folder;

  NetworkOptions network;
  std::optional<double> download_idle_timeout_s;
  int max_connections = UploadOptions().connections;
  // A failing request is abandoned once no request has made progress for this long.
  double retry_for_s = UploadOptions().retry_for.count();
};

// Empty if the file is missing or blank.
std::string read_token_file(const Path& path);

// The CA bundle of the Linux distribution that is installed at `root`.
std::optional<Path> system_ca_file(const Path& root);

// Whether the variable is 1, on, yes or true.
bool is_switched_on(const char* variable_name);

}  // namespace zrun::hub
