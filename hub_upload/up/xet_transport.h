#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "hub_upload/net/tasks.h"
#include "hub_upload/up/preupload.h"
#include "hub_upload/up/xorb_writer.h"

namespace zrun::hub {

// Lends at most `count` buffers of one size, which bounds memory. Buffers are reused, because the kernel
// would have to zero each new one.
class BufferPool {
 public:
  using Buffer = std::shared_ptr<std::byte>;

  BufferPool(int count, int64_t bytes_each) : lent_(count), bytes_each_(bytes_each) {}
  ~BufferPool();

  Buffer borrow(const Stop& stop);

 private:
  Semaphore lent_;
  int64_t bytes_each_;
  std::mutex mutex_;
  std::vector<std::byte*> spare_;
};

// What the threads that send files as xorbs share.
struct XetTransport {
  explicit XetTransport(const Destination& destination);

  XetStore store;
  XorbWriter writer{store};
  BufferPool buffers;  // Each has room for the chunks of one xorb, after xet::xorb_headroom_bytes.
  Semaphore large_shard{1};
};

// Reads the file once, and returns once the store has registered it and its SHA-256 is in the journal. If
// this machine uploaded the previous version, whose SHA-256 is `remote_id`, its chunks are not sent again.
void send_by_xet(XetTransport& transport, FileJob& job, const std::string& remote_id, const Stop& stop);

// Packs files that are much smaller than a xorb into shared xorbs, with one shard for all. The same files
// give the same xorbs, so a rerun finds them in `journal` or in the store.
//
// Returns each file's raw SHA-256. That is empty for a file that has changed or could not be read, and for
// all if the store refuses the shard.
std::vector<std::string> send_in_shared_xorbs(XetTransport& transport, std::span<Item* const> items,
                                              Journal& journal, std::atomic<int64_t>& kept_bytes,
                                              const Stop& stop);

}  // namespace zrun::hub
