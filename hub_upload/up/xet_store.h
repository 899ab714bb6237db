#pragma once

#include <optional>

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// The store lacks an endpoint that Xet needs, so the upload must use LFS.
class XetUnavailable : public SystemError {
 public:
  explicit XetUnavailable(const HttpResponse& response)
      : SystemError("the Xet store takes no uploads: {}", explain(response)) {}
};

bool is_unknown_call(const HttpResponse& response);

// The API of Xet's content store. It renews its token as needed. Thread-safe.
class XetStore {
 public:
  explicit XetStore(const Destination& destination)
      : destination_(destination), session_(destination.repo.session()) {}

  // Each returns the reason, or nothing if Xet is available.
  std::optional<std::string> why_not_offered(const Stop& stop);
  std::optional<std::string> why_not_reachable(const Stop& stop);

  // Also false if the store does not answer the query.
  bool has_xorb(const xet::Hash& hash, const Stop& stop);

  HubSession& session() const { return session_; }
  const Repo& repo() const { return destination_.repo; }

  // Retries transient failures. The request's URL is relative to the store's.
  HttpResponse call(const std::string& action, const HttpRequest& request, const Stop& stop);

  // Whether data may go to `url` without losing the encryption that the store itself has.
  bool may_send_to(const std::string& url, const Stop& stop);

  struct ShardRejection {
    std::string text;
    bool misses_xorbs;  // True if the message says so. The store may hide the cause, so false proves nothing.
  };
  std::optional<ShardRejection> post_shard(const std::string& action, std::string_view body,
                                           const Stop& stop);

 private:
  struct Access {
    std::string url;
    std::string token;
    double renew_at_s = 0;
  };

  HttpResponse request_access(const Stop& stop);
  Access access(const Stop& stop, const std::string& refused_token = "");
  // Makes one attempt. The request's URL is relative to the store's.
  HttpResponse send(const HttpRequest& request, const Stop& stop);
  HttpResponse head_xorb(const xet::Hash& xorb, const Stop& stop, double timeout_factor = 1);

  const Destination& destination_;
  HubSession& session_;
  Semaphore access_lock_{1};
  Access access_;
  std::atomic<int> unanswered_heads_ = 0;
  std::atomic<bool> takes_v2_shards_ = true;
};

}  // namespace zrun::hub
