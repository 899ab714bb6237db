#include "hub_upload/choice/credentials.h"

#include <array>

#include "core/text.h"
#include "hub_upload/api/patterns.h"

namespace zrun::hub {
namespace {

constexpr int64_t most_searched_bytes = 1 * mebi;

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

bool is_alphanumeric(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0; }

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

// Both cases must occur, so that a row of x's in a manual is no token.
bool begins_with_token(std::string_view rest) {
  constexpr size_t token_letters = 34;
  rest = rest.substr(0, token_letters + 1);
  const std::string_view word(rest.begin(), std::ranges::find_if_not(rest, is_alphanumeric));
  const auto has = [&](int (*is)(int)) { return std::ranges::any_of(word, is); };
  return word.size() == token_letters && has(::isupper) && has(::islower);
}

// A PEM header, and then the key itself: code that only mentions the header has none.
bool begins_with_private_key(std::string_view rest) {
  constexpr size_t most_bytes_to_first_line = 300;
  constexpr int least_line_letters = 40;
  rest = rest.substr(0, most_bytes_to_first_line);
  if (rest.substr(0, rest.find('-')).find("PRIVATE KEY") == std::string_view::npos) return false;
  int letters = 0;
  return std::ranges::any_of(rest, [&](char letter) {
    letters = is_alphanumeric(letter) || letter == '+' || letter == '/' ? letters + 1 : 0;
    return letters == least_line_letters;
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
  constexpr size_t least_token_letters =
      16;  // A placeholder for a server without accounts could be any word.
  constexpr int64_t sample_bytes = 512;
  if (file.size() > most_searched_bytes) return {};
  std::string text;
  for (const int64_t size : {std::min(file.size(), sample_bytes), file.size()}) {
    text.resize(size);
    file.read_at(0, std::as_writable_bytes(std::span(text)));
    const bool is_utf16 = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
    if (std::erase(text, '\0') > 0 && !is_utf16) return {};
  }
  const auto begins_with_web_token = [](std::string_view rest) { return rest.starts_with("eyJ"); };
  return {.has_private_key = has_match(text, "-----BEGIN ", begins_with_private_key),
          .has_hub_token =
              (own_token.size() >= least_token_letters && text.find(own_token) != std::string::npos) ||
              has_match(text, "hf_", begins_with_token) || has_match(text, "api_org_", begins_with_token) ||
              has_match(text, "hf_oauth_", begins_with_web_token)};
}

}  // namespace zrun::hub
