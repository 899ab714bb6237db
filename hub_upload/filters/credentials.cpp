#include "hub_upload/filters/credentials.h"

#include "core/text.h"
#include "hub_upload/api/patterns.h"

namespace zrun::hub {
namespace {

constexpr int64_t max_searched_bytes = 1 * mebi;

bool is_credential_name(const std::string& name) {
  static const Patterns credentials({".env",
                                     ".env.*",
                                     "*.env",
                                     ".envrc",
                                     ".ssh",
                                     ".aws",
                                     ".azure",
                                     ".gnupg",
                                     ".kube",
                                     ".docker",
                                     ".oci",
                                     ".kaggle",
                                     ".huggingface",
                                     ".netrc",
                                     "_netrc",
                                     ".git-credentials",
                                     ".pypirc",
                                     ".npmrc",
                                     ".pgpass",
                                     ".s3cfg",
                                     ".boto",
                                     ".passwd-s3fs",
                                     ".vault-token",
                                     ".modal.toml",
                                     ".*_history",
                                     "gcloud",
                                     "rclone.conf",
                                     "kaggle.json",
                                     "credentials.json",
                                     "stored_tokens",
                                     "id_rsa",
                                     "id_dsa",
                                     "id_ecdsa",
                                     "id_ed25519",
                                     "*.p12",
                                     "*.pfx",
                                     "*.ppk"});
  static const Patterns examples({"*example*", "*sample*", "*template*"});
  return credentials.match(name) && !examples.match(name);
}

bool is_alphanumeric(char character) { return std::isalnum(static_cast<unsigned char>(character)) != 0; }

// Calls `fits` with what follows each `start` that begins a word.
template <class Fits>
bool has_match(std::string_view text, std::string_view start, const Fits& fits) {
  for (size_t at = text.find(start); at != std::string_view::npos; at = text.find(start, at + 1)) {
    const bool follows_escape = at > 1 && text[at - 2] == '\\';  // As after "\n" in a notebook.
    if ((at == 0 || !is_alphanumeric(text[at - 1]) || follows_escape) &&
        fits(text.substr(at + start.size()))) {
      return true;
    }
  }
  return false;
}

// A token has both upper and lower case, so a row of x's in a manual does not match.
bool begins_with_token(std::string_view rest) {
  constexpr size_t token_letters = 34;
  rest = rest.substr(0, token_letters + 1);
  const std::string_view word(rest.begin(), std::ranges::find_if_not(rest, is_alphanumeric));
  const auto has = [&](int (*is)(int)) { return std::ranges::any_of(word, is); };
  return word.size() == token_letters && has(::isupper) && has(::islower);
}

// Requires key data after the PEM header, so that code which only mentions the header does not match.
bool begins_with_private_key(std::string_view rest) {
  constexpr size_t max_bytes_to_first_line = 300;
  constexpr int min_line_letters = 40;
  rest = rest.substr(0, max_bytes_to_first_line);
  if (rest.substr(0, rest.find('-')).find("PRIVATE KEY") == std::string_view::npos) return false;
  int letters = 0;
  return std::ranges::any_of(rest, [&](char character) {
    letters = is_alphanumeric(character) || character == '+' || character == '/' ? letters + 1 : 0;
    return letters == min_line_letters;
  });
}

}  // namespace

std::optional<std::string> credential_name_in(const Path& path) {
  for (const Path& part : path) {
    if (is_credential_name(to_lower_ascii(part.string()))) return part.string();
  }
  return std::nullopt;
}

Secrets find_secrets(const File& file, std::string_view own_token) {
  constexpr size_t min_token_letters = 16;  // A shorter token is a placeholder, and could match any word.
  constexpr int64_t sample_bytes = 512;
  if (file.size() > max_searched_bytes) return {};
  std::string text;
  for (const int64_t size : {std::min(file.size(), sample_bytes), file.size()}) {
    text = file.read_string(0, size);
    const bool is_utf16 = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
    if (std::erase(text, '\0') > 0 && !is_utf16) return {};
  }
  const auto begins_with_web_token = [](std::string_view rest) { return rest.starts_with("eyJ"); };
  return {.has_private_key = has_match(text, "-----BEGIN ", begins_with_private_key),
          .has_hub_token =
              (own_token.size() >= min_token_letters && text.find(own_token) != std::string::npos) ||
              has_match(text, "hf_", begins_with_token) || has_match(text, "api_org_", begins_with_token) ||
              has_match(text, "hf_oauth_", begins_with_web_token)};
}

}  // namespace zrun::hub
