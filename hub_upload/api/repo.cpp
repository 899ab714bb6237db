#include "hub_upload/api/repo.h"

#include "hub_upload/net/url.h"

namespace zrun::hub {
namespace {

Json entries_of(const std::string& action, const HttpResponse& response) {
  Json entries = json_of(action, response);
  if (!entries.is_array()) throw_bad_reply(action, "is not a list");
  return entries;
}

void add_file(const Json& entry, Listing& listing) {
  if (text_member(entry, "type") != "file") return;
  listing[text_member(entry, "path")] = {.size = integer_member(entry, "size", -1),
                                         .blob_id = text_member(entry, "oid"),
                                         .sha256 = text_member(member(entry, "lfs"), "oid")};
}

// From `Link: <URL>; rel="next"`.
std::optional<std::string> next_page(const HttpResponse& response) {
  const std::string links = response.header("link");
  const size_t relation = links.find("rel=\"next\"");
  const size_t start = links.rfind('<', relation);
  if (relation == std::string::npos || start == std::string::npos) return std::nullopt;
  return resolve_url(response.url, links.substr(start + 1, links.find('>', start) - start - 1));
}

}  // namespace

HttpRequest json_request(std::string url, const Json& body) {
  return {.method = "POST",
          .url = std::move(url),
          .headers = {{"content-type", "application/json"}},
          .body = text_body(body.dump(-1, ' ', false, Json::error_handler_t::replace))};
}

Repo::Repo(HubSession& session, RepoId id)
    : session_(session),
      id_(std::move(id)),
      web_url_(fmt::format("{}/{}{}", session.settings().endpoint, id_.type == "model" ? "" : id_.type + "s/",
                           id_.name)) {}

std::string Repo::api_url(std::string_view call) const {
  return fmt::format("{}/api/{}s/{}/{}", session_.settings().endpoint, id_.type, id_.name, call);
}

std::string Repo::api_url(std::string_view call, std::string_view revision) const {
  return api_url(call) + "/" + percent_encode(revision);
}

std::string Repo::file_url(std::string_view revision, std::string_view path) const {
  return fmt::format("{}/resolve/{}/{}", web_url_, percent_encode(revision), percent_encode_path(path));
}

HttpResponse Repo::request_revision(const std::string& revision, const Stop& stop) const {
  return session_.call_with_token("open " + id_.name, {.url = api_url("revision", revision)}, stop);
}

Revision Repo::revision_in(const HttpResponse& response) const {
  const std::string action = "open " + id_.name;
  if (response.header("x-error-code") == "RevisionNotFound") {
    throw RequestError(action, response, "check the revision");
  }
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    throw RequestError(action, response,
                       "check its name and type; if it is private or gated, " + token_advice("read it"));
  }
  const Json body = json_of(action, response);
  Revision found{.commit = text_member(body, "sha"), .is_private = member(body, "private") == true};
  if (!is_git_id(found.commit)) throw_bad_reply(action, "names no commit");
  for (const Json& file : member(body, "siblings")) found.paths.push_back(text_member(file, "rfilename"));
  return found;
}

void Repo::for_each_entry(const std::string& action, const std::string& first_url, const Stop& stop,
                          const std::function<void(const Json&)>& take) const {
  std::set<std::string> visited;
  for (std::optional<std::string> url = first_url; url;) {
    if (!visited.insert(*url).second) throw_bad_reply(action, "leads back to an earlier page");
    const HttpResponse response = session_.call_with_token(action, {.url = *url}, stop);
    for (const Json& entry : entries_of(action, response)) take(entry);
    url = next_page(response);
  }
}

Listing Repo::list(const std::string& revision, const Stop& stop) const {
  Listing listing;
  for_each_entry("list " + id_.name, api_url("tree", revision) + "?recursive=true", stop,
                 [&](const Json& entry) { add_file(entry, listing); });
  return listing;
}

Listing Repo::look_up(const std::string& revision, const std::vector<std::string>& paths,
                      const Stop& stop) const {
  constexpr int64_t paths_per_call = 250;
  const std::string action = "look up files in " + id_.name;
  Listing listing;
  for_each_chunk({0, std::ssize(paths)}, paths_per_call, [&](Range batch) {
    std::string form = "expand=false";
    for (int64_t i = batch.begin; i < batch.end; ++i) form += "&paths=" + percent_encode(paths[i]);
    const HttpRequest request{.method = "POST",
                              .url = api_url("paths-info", revision),
                              .headers = {{"content-type", "application/x-www-form-urlencoded"}},
                              .body = text_body(std::move(form))};
    for (const Json& entry : entries_of(action, session_.call_with_token(action, request, stop))) {
      add_file(entry, listing);
    }
  });
  return listing;
}

std::string Repo::read_small_file(const std::string& revision, const std::string& path,
                                  const Stop& stop) const {
  const std::string action = "read " + in_quotes(path);
  HttpResponse response = session_.call_with_token(action, {.url = file_url(revision, path)}, stop);
  require_ok(action, response);
  return std::move(response.body);
}

std::string Repo::token_advice(std::string_view needed_right) const {
  const HubSettings& settings = session_.settings();
  if (settings.token.empty()) {
    return fmt::format("set HF_TOKEN to a token that may {}, or run 'hf auth login'", needed_right);
  }
  return fmt::format("check that the token in {} is valid and may {}", settings.token_origin, needed_right);
}

}  // namespace zrun::hub
