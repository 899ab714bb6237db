#include "hub_upload/self_test/lfs_checks.h"

#include "core/hash.h"
#include "hub_upload/api/retry.h"
#include "hub_upload/up/lfs_batch.h"

namespace zrun::hub {
namespace {

// Just over the part size that public logs show.
constexpr int64_t probe_bytes = 17'000'000;

std::string query_value(const std::string& url, const std::string& name) {
  const size_t start = url.find(name + "=");
  if (start == std::string::npos) return "";
  const std::string rest = url.substr(start + name.size() + 1);
  return rest.substr(0, rest.find('&'));
}

class MultipartProbe {
 public:
  MultipartProbe(const Destination& destination, Findings& findings, Stop stop)
      : destination_(destination), findings_(findings), stop_(std::move(stop)) {}

  void run() {
    const std::optional<proto::MultipartUpload> first = ask();
    if (!first) {
      return findings_.add(
          {"multipart", Finding::Verdict::note, "a file of 17 MB is taken only in one piece"});
    }
    const std::optional<int64_t> lifetime_s = parse_count(query_value(first->part_urls(0), "X-Amz-Expires"));
    findings_.add(
        {"multipart", Finding::Verdict::ok,
         fmt::format("parts have {} bytes, and their addresses last {}", format_count(first->part_size()),
                     lifetime_s ? format_count(*lifetime_s, "second") : "for an unknown time")});
    const HttpResponse response = put(*first, 1);
    findings_.answer("multipart after a restart", response.ok(), "the addresses serve a new connection",
                     "an interrupted file starts again: " + explain(response));

    const proto::MultipartUpload second = ask().value_or(*first);
    const bool is_same =
        query_value(second.part_urls(0), "uploadId") == query_value(first->part_urls(0), "uploadId");
    const bool survives = response.ok() && put(*first, first->part_urls_size()).ok();
    findings_.answer("second batch call", survives,
                     is_same ? "gives the same upload" : "gives a new upload, and leaves the first open",
                     "leaves the first upload unusable");
    if (!survives) etags_.clear();
    finish(survives ? *first : second);
  }

 private:
  std::optional<proto::MultipartUpload> ask() {
    const std::map<std::string, LfsOffer> offers = ask_for_lfs_uploads(destination_, {&object_, 1}, stop_);
    if (offers.empty()) throw SystemError("LFS refuses a file of 17 MB");
    const auto* upload = std::get_if<proto::MultipartUpload>(&offers.begin()->second);
    return upload == nullptr ? std::nullopt : std::optional(*upload);
  }

  // Over a link of its own, which shares no more with the batch call than a new process would.
  HttpResponse put(const proto::MultipartUpload& upload, int number) {
    const std::string_view part =
        std::string_view(content_).substr((number - 1) * upload.part_size(), upload.part_size());
    Link link(destination_.repo.link().settings(), destination_.repo.link().board());
    HttpResponse response = link.call(
        "send a part",
        {.method = "PUT", .url = upload.part_urls(number - 1), .body = borrowed_body(bytes_of(part))}, stop_);
    if (response.ok()) etags_[number] = response.header("etag");
    return response;
  }

  void finish(const proto::MultipartUpload& upload) {
    const std::string action = "complete a multipart upload";
    Json parts = Json::array();
    for (int number = 1; number <= upload.part_urls_size(); ++number) {
      if (!etags_.contains(number)) require_ok("send a part", put(upload, number));
      parts.push_back({{"partNumber", number}, {"etag", etags_[number]}});
    }
    const HttpRequest request =
        lfs_request(upload.completion_url(), {{"oid", to_hex(object_.sha256)}, {"parts", parts}});
    const auto complete = [&] {
      return with_failure_as_status(destination_.repo.link().send(request, stop_));
    };
    require_ok(action,
               Retry(destination_.repo.link(), action, stop_).run(request, [&](const HttpRequest& /*same*/) {
                 return complete();
               }));
    const HttpResponse again = complete();
    findings_.answer("second completion", again.ok(), "succeeds",
                     "is refused, so a lost reply costs a batch call");
  }

  const Destination& destination_;
  Findings& findings_;
  Stop stop_;
  std::string content_ = fresh_noise(probe_bytes);
  LfsObject object_{sha256(content_), probe_bytes};
  std::map<int, std::string> etags_;
};

}  // namespace

void check_multipart(const Destination& destination, Findings& findings, const Stop& stop) {
  findings.attempt("multipart", [&] { MultipartProbe(destination, findings, stop).run(); });
}

}  // namespace zrun::hub
