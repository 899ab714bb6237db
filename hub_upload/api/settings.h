#pragma once

#include <zrun/upload.h>

#include <optional>
#include <string>

#include "core/file_system.h"
#include "hub_upload/net/http_client.h"

namespace zrun::hub {

// The bounds of what a user may set.
constexpr int connections_limit = 64;
constexpr double shortest_timeout_s = 0.1;
constexpr double longest_wait_s = 1e7;
constexpr double lowest_rate_limit = 1e3;  // Bytes a second.
constexpr double highest_rate_limit = 1e12;

// How to reach a Hub, whichever way files go.
struct HubSettings {
  // The variables and the token file of the official client, with its defaults. An argument that is not
  // empty takes the place of its variable.
  static HubSettings from_environment(const std::string& endpoint = "", const std::string& token = "");

  std::string endpoint = "https://huggingface.co";
  std::string token;  // Empty for none.
  // Where the token came from, for messages: a variable, or `token_file`.
  std::string token_origin;
  // Read again after a refusal, because the official client renews tokens in it.
  std::optional<Path> token_file;
  // A login can be renewed only under the id that made it, which is that of `hf auth login`. It is no secret.
  std::string oauth_client_id = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";
  bool send_token_to_read = true;
  bool offline = false;
  bool xet_disabled = false;
  Path cache_folder;
  Path journal_folder;

  NetworkOptions network;
  std::optional<double> download_silence_limit_s;
  int most_connections = UploadOptions().connections;
  // A request is given up once it has failed, and nothing else has arrived, for this long.
  double retry_for_s = UploadOptions().retry_for.count();
};

// Empty if the file is missing or blank.
std::string read_token_file(const Path& path);

// The list of certificate authorities of the Linux distribution that is installed at `root`.
std::optional<Path> system_ca_file(const Path& root);

// Whether the variable is 1, on, yes or true.
bool is_switched_on(const char* variable_name);

}  // namespace zrun::hub
