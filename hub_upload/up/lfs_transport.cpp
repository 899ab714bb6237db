#include "hub_upload/up/lfs.h"

#include "core/hash.h"
#include "hub_upload/api/hub_session.h"

namespace zrun::hub {
namespace {

constexpr int max_restarts = 3;
constexpr int64_t usual_part_bytes = 16'000'000;

// The server has expired or dropped this upload, so a new one must be started.
class UploadLost : public SystemError {
 public:
  explicit UploadLost(const std::string& reason) : SystemError("{}", reason) {}
};

// Other errors, such as a full quota or a proxy's refusal, must not discard the parts already uploaded.
bool is_expired_url(const HttpResponse& response) {
  const bool is_refused = response.status == 400 || response.status == 401 || response.status == 403;
  return response.status == 404 || response.status == 410 ||
         (is_refused && mentions_any(response, {"expired", "signature", "accessdenied"}));
}

void add_headers(const proto::LfsAction& action, HttpRequest& request) {
  for (const auto& [name, value] : action.headers()) request.headers[name] = value;
}

class LfsSender {
 public:
  LfsSender(const Destination& destination, FileJob& job, std::optional<LfsOffer> offer, Stop stop)
      : destination_(destination),
        job_(job),
        first_offer_(std::move(offer)),
        stop_(std::move(stop)),
        sha256_(job.journal.facts().sha256) {}

  void send() {
    const Journal::Facts facts = job_.journal.facts();
    std::optional<proto::MultipartUpload> resumed = facts.multipart;
    if (resumed && resumed->sha256() != sha256_) {
      restart_reason_ = "it has changed since the last run";
      resumed.reset();
    }
    if (facts.basic_started) {
      restart_reason_ = "it was interrupted, and the server takes it only in one piece";
    }
    for (int restarts = 0;; ++restarts) {
      try {
        if (restarts == 0 && resumed) {
          send_parts(*resumed);
        } else {
          start_new_upload();
        }
        return job_.journal.record_lfs_finished(sha256_);
      } catch (const UploadLost& lost) {
        if (restarts == max_restarts) {
          throw SystemError("cannot {}: it was started {} times, and {}", job_.action(), restarts + 1,
                            lost.what());
        }
        restart_reason_ = fmt::format("its upload has expired or was dropped, as {}", lost.what());
      }
    }
  }

 private:
  void require_upload_open(const HttpResponse& response) const {
    if (is_expired_url(response)) throw UploadLost(explain(response));
    if (response.ok()) return;
    const bool has_parts = !job_.journal.facts().etags.empty();
    throw RequestError(job_.action(), response,
                       has_parts ? "if this persists, removing " + job_.journal.path().string() +
                                       " restarts the file's upload"
                                 : "");
  }

  // Earlier files have priority, and a file requests its URLs only once it has a connection. If files shared
  // a slow network evenly, all of their URLs would expire before they finished.
  Semaphore::Permit acquire_connection(int64_t bytes, const Stop& stop) {
    return job_.session.pool().acquire(bytes, stop, job_.priority);
  }

  void start_new_upload() {
    Retry retry(job_.session, job_.action(), stop_);
    for (int64_t reserved_bytes = std::min(job_.size(), usual_part_bytes);; reserved_bytes = job_.size()) {
      job_.progress.begin_transfer(waiting_phase);
      Semaphore::Permit permit = acquire_connection(reserved_bytes, stop_);
      const LfsOffer offer =
          first_offer_ ? *first_offer_ : request_lfs_upload(destination_, job_, sha256_, stop_);
      first_offer_.reset();
      if (std::holds_alternative<AlreadyStored>(offer)) {
        if (!has_sent_) job_.kept_bytes = job_.size();
        return;
      }
      if (!restart_reason_.empty()) {
        job_.notify("starting again, because " + std::exchange(restart_reason_, ""));
      }
      if (const auto* multipart = std::get_if<proto::MultipartUpload>(&offer)) {
        job_.journal.record_multipart(*multipart);
        permit.reset();
        return send_parts(*multipart);
      }
      if (reserved_bytes == job_.size() && put_whole(std::get<BasicUpload>(offer), retry)) return;
    }
  }

  HttpRequest put_request(const std::string& url, Range range, ProgressTracker::Part& part_progress) {
    has_sent_ = true;
    return {
        .method = "PUT",
        .url = url,
        .body = job_.source.body(job_.file, range),
        .payload_bytes = range.size(),
        .on_progress = [&part_progress, range](int64_t moved) { part_progress.show(moved, range.size()); }};
  }

  // Returns false if it must be retried with a new URL. These URLs are valid for only minutes.
  bool put_whole(const BasicUpload& upload, Retry& retry) {
    job_.journal.record_basic_started();
    job_.begin_sending(0);
    ProgressTracker::Part part_progress(job_.progress, job_.size());
    HttpRequest request = put_request(upload.put.url(), {0, job_.size()}, part_progress);
    add_headers(upload.put, request);
    const HttpResponse response = job_.session.send(retry.adjusted(request), stop_);
    if (Retry::is_needed_after(response)) {
      retry.wait_after(response);
      if (job_.size() > usual_part_bytes) {
        restart_reason_ = "the server takes it only in one piece, and " + explain(response);
      }
      return false;
    }
    require_upload_open(response);
    part_progress.complete();
    job_.session.note_progress();
    if (upload.verify) verify(*upload.verify);
    return true;
  }

  void send_parts(const proto::MultipartUpload& upload) {
    const auto range_of = [&](int number) {
      return Range{(number - 1) * upload.part_size(), number * upload.part_size()}.overlap({0, job_.size()});
    };
    const std::map<int, std::string> etags = job_.journal.facts().etags;
    int64_t journalled_bytes = 0;
    for (const auto& [number, etag] : etags) journalled_bytes += range_of(number).size();
    job_.begin_sending(journalled_bytes);
    TaskGroup::run(stop_, [&](TaskGroup& group) {
      for (int number = 1; number <= upload.part_urls_size(); ++number) {
        if (etags.contains(number)) continue;
        Semaphore::Permit permit = acquire_connection(range_of(number).size(), group.stop());
        group.start([&, number, held = std::move(permit)] {
          put_part(number, upload.part_urls(number - 1), range_of(number), group.stop());
        });
      }
    });
    job_.progress.set_phase("finishing");
    complete(upload);
    if (upload.has_verify()) verify(upload.verify());
  }

  void put_part(int number, const std::string& url, Range range, const Stop& stop) {
    ProgressTracker::Part part_progress(job_.progress, range.size());
    const HttpRequest request = put_request(url, range, part_progress);
    HttpResponse response = job_.session.call(job_.action(), request, stop);
    // Storage answers 400 to a body that was corrupted in transit.
    if (response.status == 400 && !is_expired_url(response)) {
      response = job_.session.call(job_.action(), request, stop);
    }
    require_upload_open(response);
    const std::string etag = response.header("etag");
    if (etag.empty() || find_invalid_utf8(etag)) throw_bad_reply(job_.action(), "to a part has no ETag");
    job_.journal.record_part(number, etag);
    part_progress.complete();
    job_.session.note_progress();
  }

  void complete(const proto::MultipartUpload& upload) {
    HttpRequest request = completion_request(upload, job_.journal.facts().etags);
    request.reply_timeout_factor = slow_reply_timeout_factor;
    const auto attempt = [&](HttpRequest next) {
      return with_failure_as_status(job_.session.send(std::move(next), stop_));
    };
    HttpResponse response;
    try {
      response = Retry(job_.session, job_.action(), stop_).run(request, attempt);
    } catch (const RequestError&) {
      // One attempt may have succeeded, which makes the retries fail. Asking the server could end an upload
      // that is still open, so it is the last resort.
      const LfsOffer offer = request_lfs_upload(destination_, job_, sha256_, stop_);
      if (std::holds_alternative<AlreadyStored>(offer)) return;
      throw;
    }
    require_upload_open(response);
  }

  void verify(const proto::LfsAction& action) {
    HttpRequest request = lfs_request(action.url(), {{"oid", to_hex(sha256_)}, {"size", job_.size()}});
    add_headers(action, request);
    const HttpResponse response = request.headers.contains("authorization")
                                      ? job_.session.call(job_.action(), request, stop_)
                                      : job_.session.call_with_token(job_.action(), request, stop_);
    require_upload_open(response);
  }

  const Destination& destination_;
  FileJob& job_;
  std::optional<LfsOffer> first_offer_;
  Stop stop_;
  std::string sha256_;
  // It is reported only once the file really has to be sent again.
  std::string restart_reason_;
  std::atomic<bool> has_sent_ = false;
};

}  // namespace

void send_by_lfs(const Destination& destination, FileJob& job, std::optional<LfsOffer> offer,
                 const Stop& stop) {
  LfsSender(destination, job, std::move(offer), stop).send();
}

}  // namespace zrun::hub
