#pragma once

#include <optional>

#include "hub_upload/up/file_job.h"

namespace zrun::hub {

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

  void post_xorb(const std::string& action, const xet::Hash& hash, std::span<const std::byte> body,
                 ProgressBoard::Share& share, const Stop& stop);

  struct Objection {
    std::string text;
    bool misses_xorbs;  // As far as its words tell.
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
