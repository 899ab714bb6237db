#pragma once

#include "hub_upload/up/buffer_pool.h"
#include "hub_upload/up/xorb_writer.h"

namespace zrun::hub {

// Sends files as xorbs, reading each once. Threads may send several files at a time.
class XetTransport {
 public:
  XetTransport(XetStore& store, int most_connections);

  // Returns once the store has registered the file, and its SHA-256 is in the journal. Chunks that the
  // version with the SHA-256 `remote_id` has are not sent, if this machine has sent that version.
  void send(FileJob& job, const std::string& remote_id, const Stop& stop);

  XetStore& store() { return store_; }
  XorbWriter& writer() { return writer_; }
  // Room for the chunks of one xorb, after xet::xorb_headroom_bytes.
  BufferPool::Buffer borrow_buffer(const Stop& stop) { return buffers_.borrow(stop); }

 private:
  class Sender;

  XetStore& store_;
  XorbWriter writer_;
  BufferPool buffers_;
  Gate large_shard_{1};
};

}  // namespace zrun::hub
