#pragma once

#include "hub_upload/up/xet_store.h"

namespace zrun::hub {

// For XetStore::call. `body` must outlive it.
HttpRequest direct_xorb_post(const xet::Hash& hash, std::span<const std::byte> body);

// Gets xorbs into the store: through a grant of an address in its storage, or else by a direct POST. Threads
// may share it.
class XorbWriter {
 public:
  explicit XorbWriter(XetStore& store) : store_(store), link_(store.link()) {}

  // Which claim of the store that it has the xorb already is believed.
  enum class Trust {
    any,
    grants,  // For an old xorb, which only a write saves from the collector, however HEAD answers.
    none,
  };

  struct Xorb {
    std::string action;
    xet::Hash hash;
    // Reads and compresses. It is called once at most, and not if HEAD finds the xorb.
    std::function<std::span<const std::byte>()> make_body;
    Trust trust = Trust::any;
  };

  // False if the store had it already. Throws XetUnavailable if it takes xorbs in neither way.
  bool write(const Xorb& xorb, ProgressBoard::Share& share, const Stop& stop);

  bool has_used_grants() const { return has_used_grants_; }

 private:
  enum class Outcome { sent, found, not_offered, failed };

  bool asks_for_grants() const;
  Outcome write_through_grant(const Xorb& xorb, const HttpRequest& upload, uint64_t checksum,
                              HttpResponse& failure, const Stop& stop);
  HttpRequest as_granted(const Json& grant, HttpRequest upload, const Stop& stop);

  XetStore& store_;
  Link& link_;
  std::atomic<bool> is_offered_ = true;
  std::atomic<bool> has_used_grants_ = false;
  std::atomic<int> failed_xorbs_ = 0;
};

}  // namespace zrun::hub
