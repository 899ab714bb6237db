#pragma once

#include "hub_upload/up/buffer_pool.h"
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

  XetStore& store_;
  BufferPool buffers_;
  Gate large_shard_{1};
};

}  // namespace zrun::hub
