#pragma once

#include <optional>
#include <string>

#include "core/file_system.h"

// Recognises what must not be uploaded by accident.
namespace zrun::hub {

// The part of `path` that is a usual name for credentials, such as .env or .ssh.
std::optional<std::string> credential_name_in(const Path& path);

struct Secrets {
  bool has_private_key = false;
  bool has_hub_token = false;  // It holds `own_token`, or text in the format of a Hub token.
};

// Only a small text file is searched.
Secrets find_secrets(const File& file, std::string_view own_token);

}  // namespace zrun::hub
