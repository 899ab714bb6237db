#pragma once

#include "hub_upload/up/xet_store.h"

namespace zrun::hub {

// For XetStore::call. `body` must outlive it.
HttpRequest direct_xorb_post(const xet::Hash& hash, std::span<const std::byte> body);

// Uploads xorbs through a grant, which is a signed storage URL, or else by a direct POST. Thread-safe.
class XorbWriter {
 public:
  explicit XorbWriter(XetStore& store) : store_(store), session_(store.session()) {}

  // Which of the store's claims to have a xorb already are believed.
  enum class Trust {
    any,
    grants,  // For an old xorb: whatever HEAD answers, only a write saves it from garbage collection.
    none,
  };

  struct Xorb {
    std::string action;
    xet::Hash hash;
    // Reads and compresses. It is called once at most, and not if HEAD finds the xorb.
    std::function<std::span<const std::byte>()> make_body;
    Trust trust = Trust::any;
  };

  // Returns false if the store already had the xorb. Throws XetUnavailable if neither method is supported.
  bool write(const Xorb& xorb, ProgressTracker::Part& part_progress, const Stop& stop);

  bool has_used_grants() const { return has_used_grants_; }

 private:
  enum class Outcome { sent, found, not_offered, failed };

  bool asks_for_grants() const;
  Outcome write_through_grant(const Xorb& xorb, const HttpRequest& upload, uint64_t checksum,
                              HttpResponse& failure, const Stop& stop);
  HttpRequest as_granted(const Json& grant, HttpRequest upload, const Stop& stop);

  XetStore& store_;
  HubSession& session_;
  std::atomic<bool> is_offered_ = true;
  std::atomic<bool> has_used_grants_ = false;
  std::atomic<int> failed_xorbs_ = 0;
};

}  // namespace zrun::hub
