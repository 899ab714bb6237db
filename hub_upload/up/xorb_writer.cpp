#include "hub_upload/up/xorb_writer.h"

#include "hub_upload/api/hub_session.h"
#include "hub_upload/net/url.h"
#include "hub_upload/xet/hashes.h"

namespace zrun::hub {
namespace {

constexpr int max_grants_per_xorb = 3;
constexpr int max_failed_xorbs = 3;

// True after an expired URL, a stalled body, or an earlier attempt that is still being stored.
bool new_grant_may_help(const HttpResponse& response) {
  return is_transient(response) || response.status == 400 || response.status == 403 || response.status == 409;
}

}  // namespace

HttpRequest direct_xorb_post(const xet::Hash& hash, std::span<const std::byte> body) {
  return {.method = "POST",
          .url = "/v1/xorbs/default/" + xet::to_text(hash),
          .headers = {{"content-type", "application/octet-stream"}},
          .body = borrowed_body(body),
          .payload_bytes = std::ssize(body)};
}

// A firewall may allow the store but not its storage. Once grants have worked, an outage does not disable
// them.
bool XorbWriter::asks_for_grants() const {
  return is_offered_ && (has_used_grants_ || failed_xorbs_ < max_failed_xorbs);
}

// The result has only the grant's headers. Its URL is empty if the grant is unusable.
HttpRequest XorbWriter::as_granted(const Json& grant, HttpRequest upload, const Stop& stop) {
  upload.method = text_member(grant, "method");
  upload.url = text_member(grant, "url");
  upload.headers.clear();
  for (const auto& [name, value] : member(grant, "headers").items()) {
    if (value.is_string()) upload.headers[to_lower_ascii(name)] = value.get<std::string>();
  }
  upload.headers.erase("content-length");  // libcurl sends it.
  if ((upload.method != "PUT" && upload.method != "POST") || text_member(grant, "id").empty() ||
      !store_.may_send_to(upload.url, stop)) {
    upload.url.clear();
  }
  return upload;
}

XorbWriter::Outcome XorbWriter::write_through_grant(const Xorb& xorb, const HttpRequest& upload,
                                                    uint64_t checksum, HttpResponse& failure,
                                                    const Stop& stop) {
  const std::string name = "default/" + xet::to_text(xorb.hash);
  const HttpRequest query =
      json_request("/v1/xorb-grants/" + name,
                   {{"length", upload.body.size},
                    {"checksum", {{"algo", "crc64nvme"}, {"value", std::to_string(checksum)}}}});
  Retry retry(session_, xorb.action, stop);
  for (int grants = 0; grants < max_grants_per_xorb; ++grants) {
    const HttpResponse answer = store_.call(xorb.action, query, stop);
    if (is_unknown_call(answer)) return Outcome::not_offered;
    if (answer.status == 200) return Outcome::found;
    const Json grant = json_of(xorb.action, answer);
    const HttpRequest request = as_granted(grant, upload, stop);
    if (request.url.empty()) return Outcome::failed;

    failure = session_.send(retry.adjusted(request), stop);
    if (failure.ok() || failure.status == 412) {  // 412: an earlier attempt has arrived.
      const std::string path =
          fmt::format("/v1/xorb-commits/{}/grant/{}", name, percent_encode(text_member(grant, "id")));
      failure = store_.call(xorb.action, {.method = "POST", .url = path, .body = text_body("")}, stop);
      if (failure.status == 404) continue;  // Storage has lost the body.
      require_ok(xorb.action, failure);
      return Outcome::sent;
    }
    if (failure.network_error == NetworkError::slow) {
      retry.wait_after(failure);
      continue;
    }
    if (!new_grant_may_help(failure)) break;
    retry.pause_after(failure);
    if (failure.network_error != NetworkError::none && !has_used_grants_) break;
  }
  return Outcome::failed;
}

bool XorbWriter::write(const Xorb& xorb, ProgressTracker::Part& part_progress, const Stop& stop) {
  std::span<const std::byte> body;
  const auto upload = [&] {
    if (body.empty()) body = xorb.make_body();
    HttpRequest request = direct_xorb_post(xorb.hash, body);
    request.on_progress = [&](int64_t moved) { part_progress.show(moved, std::ssize(body)); };
    return request;
  };
  Retry retry(session_, xorb.action, stop);
  for (bool tries_grant = xorb.trust != Trust::none && asks_for_grants();; tries_grant = true) {
    HttpResponse failure;
    if (tries_grant) {
      const HttpRequest request = upload();
      const Outcome outcome = write_through_grant(xorb, request, xet::crc64_nvme(body), failure, stop);
      if (outcome == Outcome::sent) has_used_grants_ = true;
      if (outcome == Outcome::sent || outcome == Outcome::found) {
        session_.note_progress();
        return outcome == Outcome::sent;
      }
      if (outcome == Outcome::not_offered) is_offered_ = false;
      ++failed_xorbs_;
    }
    if (xorb.trust == Trust::any && !asks_for_grants() && store_.has_xorb(xorb.hash, stop)) return false;
    const HttpResponse response = store_.call(xorb.action, upload(), stop);
    if (!is_unknown_call(response)) {
      require_ok(xorb.action, response);
      session_.note_progress();
      return true;
    }
    // Without the direct POST, grants are the only way to use Xet.
    if (!is_offered_ || (tries_grant && !(has_used_grants_ && is_transient(failure)))) {
      throw XetUnavailable(response);
    }
    if (tries_grant) retry.wait_after(failure);
  }
}

}  // namespace zrun::hub
