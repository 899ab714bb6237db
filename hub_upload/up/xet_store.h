#pragma once

#include <optional>

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

// The store lacks a call that Xet cannot do without, so only LFS is left.
class XetUnavailable : public SystemError {
 public:
  explicit XetUnavailable(const HttpResponse& response)
      : SystemError("the Xet store takes no uploads: {}", explain(response)) {}
};

bool is_unknown_call(const HttpResponse& response);

// The calls to Xet's content store, under a token that is renewed as needed. Threads may share it.
class XetStore {
 public:
  explicit XetStore(const Destination& destination)
      : destination_(destination), link_(destination.repo.link()) {}

  // Each gives the reason why not, if there is one.
  std::optional<std::string> why_not_offered(const Stop& stop);
  std::optional<std::string> why_not_reachable(const Stop& stop);

  // False also where the store does not tell.
  bool has_xorb(const xet::Hash& hash, const Stop& stop);

  Link& link() const { return link_; }
  const Repo& repo() const { return destination_.repo; }

  // Again and again, until the answer is final. The request's address is relative to the store's.
  HttpResponse call(const std::string& action, const HttpRequest& request, const Stop& stop);

  // Whether data may go to `url` without losing the encryption that the store itself has.
  bool may_send_to(const std::string& url, const Stop& stop);

  struct Objection {
    std::string text;
    bool misses_xorbs;  // Its words say so. The store may hide the cause, so false proves nothing.
  };
  std::optional<Objection> post_shard(const std::string& action, std::string_view body, const Stop& stop);

 private:
  struct Access {
    std::string url;
    std::string token;
    double renew_at_s = 0;
  };

  HttpResponse ask_for_access(const Stop& stop);
  Access access(const Stop& stop, const std::string& refused_token = "");
  // One attempt. The request's address is relative to the store's.
  HttpResponse send(const HttpRequest& request, const Stop& stop);
  HttpResponse ask_for(const xet::Hash& xorb, const Stop& stop, double patience = 1);

  const Destination& destination_;
  Link& link_;
  Gate renewal_{1};
  Access access_;
  std::atomic<int> unanswered_questions_ = 0;
  std::atomic<bool> takes_v2_shards_ = true;
};

}  // namespace zrun::hub
