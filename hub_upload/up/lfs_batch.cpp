#include "hub_upload/up/lfs.h"

#include "core/hash.h"

namespace zrun::hub {
namespace {

proto::LfsAction read_action(const Json& action, const std::string& endpoint) {
  proto::LfsAction result;
  std::string url = text_member(action, "href");
  // Mirrors pass the Hub's own addresses on unchanged.
  if (const std::string hub = HubSettings().endpoint; url.starts_with(hub + "/")) {
    url.replace(0, hub.size(), endpoint);
  }
  result.set_url(url);
  for (const auto& [name, value] : member(action, "header").items()) {
    if (value.is_string()) (*result.mutable_headers())[to_lower_ascii(name)] = value.get<std::string>();
  }
  return result;
}

proto::MultipartUpload read_multipart(const proto::LfsAction& upload, const Json& part_size,
                                      const std::string& action, int64_t file_bytes) {
  proto::MultipartUpload result;
  result.set_part_size(
      parse_count(part_size.is_string() ? part_size.get<std::string>() : part_size.dump()).value_or(0));
  result.set_completion_url(upload.url());
  std::map<int64_t, std::string> urls;
  for (const auto& [name, value] : upload.headers()) {
    if (const std::optional<int64_t> number = parse_count(name)) urls[*number] = value;
  }
  const bool covers_file = result.part_size() > 0 &&
                           std::ssize(urls) == (file_bytes - 1) / result.part_size() + 1 &&
                           urls.begin()->first == 1 && urls.rbegin()->first == std::ssize(urls);
  if (!covers_file) throw_bad_reply(action, "offers parts that do not add up to the file");
  for (const auto& [number, url] : urls) result.add_part_urls(url);
  return result;
}

HttpResponse call_batch(const Destination& destination, const std::string& action,
                        std::span<const LfsObject> objects, const Stop& stop) {
  Json query{
      {"operation", "upload"}, {"transfers", Json::array({"basic", "multipart"})}, {"hash_algo", "sha256"}};
  for (const LfsObject& object : objects) {
    query["objects"].push_back({{"oid", to_hex(object.sha256)}, {"size", object.size}});
  }
  if (!destination.pull_request) query["ref"] = {{"name", destination.revision}};
  const HttpRequest request = lfs_request(destination.repo.web_url() + ".git/info/lfs/objects/batch", query);
  return destination.repo.session().call_with_token(action, request, stop);
}

LfsOffer read_offer(const Json& answer, const LfsObject& object, const std::string& action,
                    const std::string& endpoint) {
  const Json& actions = member(answer, "actions");
  const Json& upload = member(actions, "upload");
  if (upload.is_null()) return AlreadyStored{};

  BasicUpload basic{.put = read_action(upload, endpoint)};
  if (const Json& verify = member(actions, "verify"); !verify.is_null()) {
    basic.verify = read_action(verify, endpoint);
  }
  const Json& part_size = member(member(upload, "header"), "chunk_size");
  if (part_size.is_null()) return basic;

  proto::MultipartUpload multipart = read_multipart(basic.put, part_size, action, object.size);
  multipart.set_sha256(object.sha256);
  if (basic.verify) *multipart.mutable_verify() = *basic.verify;
  return multipart;
}

}  // namespace

std::map<std::string, LfsOffer> request_lfs_uploads(const Destination& destination,
                                                    std::span<const LfsObject> objects, const Stop& stop) {
  const std::string action = "send " + format_count(std::ssize(objects), "file");
  const Json reply = json_of(action, call_batch(destination, action, objects, stop));
  std::map<std::string, const Json*> answers;
  for (const Json& answer : member(reply, "objects")) answers[text_member(answer, "oid")] = &answer;
  std::map<std::string, LfsOffer> offers;
  for (const LfsObject& object : objects) {
    const auto answer = answers.find(to_hex(object.sha256));
    if (answer == answers.end() || !member(*answer->second, "error").is_null()) continue;
    offers.emplace(object.sha256, read_offer(*answer->second, object, action,
                                             destination.repo.session().settings().endpoint));
  }
  return offers;
}

HttpResponse with_failure_as_status(HttpResponse response) {
  const auto says = [&](std::string_view word) { return response.body.find(word) != std::string::npos; };
  if (says("NoSuchUpload") || says("InvalidPart")) {
    response.status = 404;
  } else if (response.ok() && (says("<Error>") || !member(json_or_null(response.body), "error").is_null())) {
    response.status = 500;
  }
  return response;
}

HttpRequest lfs_request(std::string url, const Json& body) {
  HttpRequest request = json_request(std::move(url), body);
  request.headers["accept"] = request.headers["content-type"] = "application/vnd.git-lfs+json";
  return request;
}

HttpRequest completion_request(const proto::MultipartUpload& upload,
                               const std::map<int, std::string>& etags) {
  Json parts = Json::array();
  for (const auto& [number, etag] : etags) parts.push_back({{"partNumber", number}, {"etag", etag}});
  return lfs_request(upload.completion_url(), {{"oid", to_hex(upload.sha256())}, {"parts", parts}});
}

LfsOffer request_lfs_upload(const Destination& destination, const FileJob& job, const std::string& sha256,
                            const Stop& stop) {
  const LfsObject object{sha256, job.size()};
  HttpResponse response = call_batch(destination, job.action(), {&object, 1}, stop);
  const Json reply = json_of(job.action(), response);
  const Json& objects = member(reply, "objects");
  if (!objects.is_array() || objects.size() != 1) throw_bad_reply(job.action(), "does not mention the file");

  if (const Json& error = member(objects[0], "error"); !error.is_null()) {
    response.status = static_cast<int>(integer_member(error, "code", 422));
    response.body = error.dump();
    throw RequestError(job.action(), response);
  }
  return read_offer(objects[0], object, job.action(), job.session.settings().endpoint);
}

}  // namespace zrun::hub
