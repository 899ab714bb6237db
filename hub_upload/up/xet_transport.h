#pragma once

#include "hub_upload/up/xet_store.h"

namespace zrun::hub {

// Sends files as xorbs, reading each once. Threads may send several files at a time.
class XetTransport {
 public:
  XetTransport(XetStore& store, int most_connections);

  // Returns once the store has registered the file, and its SHA-256 is in the journal.
  void send(FileJob& job, const Stop& stop);

 private:
  class Sender;
  using Buffer = std::shared_ptr<std::vector<std::byte>>;

  // Room for one xorb. Waiting for it is what bounds memory.
  Buffer borrow_buffer(const Stop& stop);

  XetStore& store_;
  Gate buffers_in_use_;
  Gate large_shard_{1};
  std::mutex mutex_;
  std::vector<std::vector<std::byte>> spare_buffers_;
};

}  // namespace zrun::hub
