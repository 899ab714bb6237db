#pragma once

#include "hub_upload/api/link.h"

// `hf auth login` gives a token that expires, and keeps the means to renew it in stored_tokens, beside the
// token file.
namespace zrun::hub {

// The official client renews a login this long before its end too.
constexpr int64_t login_renewal_margin_s = int64_t{24} * 3600;

// The token to use in place of `token`, which came from the token file. A login in its last day is renewed,
// and saved for other processes. If that fails, it warns and returns `token`.
std::string renewed_login(Link& link, const std::string& token, const Stop& stop);

// Warns if the token expires within `horizon_s` and nothing here can renew it.
void warn_of_expiring_login(Link& link, int64_t horizon_s);

}  // namespace zrun::hub
