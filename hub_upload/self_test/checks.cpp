#include "hub_upload/self_test/self_test.h"

#include "core/hash.h"
#include "hub_upload/api/hub_session.h"
#include "hub_upload/up/lfs.h"
#include "hub_upload/up/xorb_writer.h"
#include "hub_upload/xet/shard.h"
#include "hub_upload/xet/xorb.h"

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
    const std::map<std::string, LfsOffer> offers = request_lfs_uploads(destination_, {&object_, 1}, stop_);
    if (offers.empty()) throw SystemError("LFS refuses a file of 17 MB");
    const auto* upload = std::get_if<proto::MultipartUpload>(&offers.begin()->second);
    return upload == nullptr ? std::nullopt : std::optional(*upload);
  }

  // Uses a new session, which shares as little with the batch call as a new process would.
  HttpResponse put(const proto::MultipartUpload& upload, int number) {
    const std::string_view part =
        std::string_view(content_).substr((number - 1) * upload.part_size(), upload.part_size());
    HubSession session(destination_.repo.session().settings(), destination_.repo.session().tracker());
    HttpResponse response = session.call(
        "send a part",
        {.method = "PUT", .url = upload.part_urls(number - 1), .body = borrowed_body(bytes_of(part))}, stop_);
    if (response.ok()) etags_[number] = response.header("etag");
    return response;
  }

  void finish(const proto::MultipartUpload& upload) {
    const std::string action = "complete a multipart upload";
    for (int number = 1; number <= upload.part_urls_size(); ++number) {
      if (!etags_.contains(number)) require_ok("send a part", put(upload, number));
    }
    const HttpRequest request = completion_request(upload, etags_);
    const auto complete = [&] {
      return with_failure_as_status(destination_.repo.session().send(request, stop_));
    };
    require_ok(action, Retry(destination_.repo.session(), action, stop_)
                           .run(request, [&](const HttpRequest& /*same*/) { return complete(); }));
    const HttpResponse again = complete();
    findings_.answer("second completion", again.ok(), "succeeds",
                     "is refused, so a lost reply costs a batch call");
  }

  const Destination& destination_;
  Findings& findings_;
  Stop stop_;
  std::string content_ = random_bytes(probe_bytes);
  LfsObject object_{sha256(content_), probe_bytes};
  std::map<int, std::string> etags_;
};

// A file of one chunk, which is also a xorb.
class Sample {
 public:
  Sample() : content_(random_bytes(xet::min_chunk_bytes)), chunks_{xet::hash_chunk(bytes_of(content_))} {}

  xet::Hash hash() const { return xet::xorb_hash(chunks_); }

  bool write(XorbWriter& writer, ProgressTracker& tracker, const Stop& stop) const {
    const std::string bytes = body();
    ProgressTracker::Entry progress(tracker, "a xorb", std::ssize(content_));
    ProgressTracker::Part part_progress(progress, std::ssize(content_));
    return writer.write({"send a xorb", hash(), [&] { return bytes_of(bytes); }}, part_progress, stop);
  }

  std::string body() const {
    std::string buffer = std::string(xet::xorb_headroom_bytes, '\0') + content_;
    buffer.resize(xet::encode_xorb_in_place(std::as_writable_bytes(std::span(buffer)), chunks_));
    return buffer;
  }

  std::string shard() const {
    xet::ShardBuilder builder;
    builder.add_xorb(chunks_);
    builder.end_file(sha256(content_));
    return builder.take_shard();
  }

 private:
  std::string content_;
  std::vector<xet::Chunk> chunks_;
};

}  // namespace

void check_multipart(const Destination& destination, Findings& findings, const Stop& stop) {
  findings.attempt("multipart", [&] { MultipartProbe(destination, findings, stop).run(); });
}

bool check_xet_store(const Destination& destination, Findings& findings, const Stop& stop) {
  ProgressTracker& tracker = destination.repo.session().tracker();
  XetStore store(destination);
  XorbWriter writer(store);
  const Sample sample;
  std::optional<std::string> problem;
  const bool is_answered = findings.attempt("xet", [&] {
    problem = store.why_not_offered(stop);
    if (!problem) problem = store.why_not_reachable(stop);
    try {
      if (!problem) sample.write(writer, tracker, stop);
    } catch (const XetUnavailable& reason) {
      problem = reason.what();
    }
    findings.answer("xet", !problem, "the store takes xorbs", problem.value_or("") + ", so files use LFS");
  });
  if (!is_answered || problem) return false;

  findings.answer("xorb grants", writer.has_used_grants(), "offered",
                  "not usable, so xorbs use the direct POST");
  findings.attempt("unreferenced xorbs", [&] {
    const bool head_tells = store.has_xorb(sample.hash(), stop);
    const bool is_spared = !sample.write(writer, tracker, stop);
    findings.answer("xorb HEAD", head_tells, "finds a xorb that no shard names",
                    "does not find a xorb that no shard names");
    findings.answer("unreferenced xorbs", is_spared, "are not sent twice, so a new machine resumes an upload",
                    "are sent again, so only the journal resumes an upload");
  });
  findings.attempt("direct POST", [&] {
    const Sample other;
    const std::string body = other.body();
    const HttpResponse response =
        store.call("send a xorb", direct_xorb_post(other.hash(), bytes_of(body)), stop);
    findings.answer("direct POST", response.ok(), "takes a xorb without a grant", explain(response));
  });
  findings.check("refused shard", [&] {
    const std::optional<XetStore::ShardRejection> rejection =
        store.post_shard("send a shard", Sample().shard(), stop);
    if (!rejection) throw SystemError("the store accepts a file whose xorb was never sent");
    return "for a missing xorb, " + rejection->text;
  });
  return true;
}

}  // namespace zrun::hub
