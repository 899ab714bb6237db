#pragma once

#include "hub_upload/up/lfs.h"
#include "hub_upload/up/preupload.h"
#include "hub_upload/up/xet_transport.h"
#include "hub_upload/upload.h"

namespace zrun::hub {

class WrongTransport : public InputError {
 public:
  explicit WrongTransport(const std::string& reason)
      : InputError("{}; leave out --transport to use LFS", reason) {}
};

// False for an error that may concern only one file, which must not hold up the other files.
bool should_abort_upload(const Error& error);

// Uploads large files to the Hub's storage, and chooses the transport for each. Thread-safe.
class LargeFiles {
 public:
  LargeFiles(const Destination& destination, Transport wanted);

  // Gives `item` its id, once the Hub has its content.
  void store(Item& item, int64_t priority, ProgressTracker::Entry& progress, const Stop& stop);

  // Stores the smaller of the large files among `items` in shared requests, and gives them their ids. A file
  // that fails is left for store(), which reports the error.
  void store_small_files_in_batches(std::span<Item* const> items, const Stop& stop);

  // After the commit, only the digest is worth keeping.
  void shrink_journal(const Item& item);

  int64_t kept_bytes() const { return kept_bytes_; }

 private:
  enum class XetState { unknown, usable, unreachable, absent };

  Path journal_path_of(const SourceFile& source) const;
  void with_journal(const SourceFile& source, const Stop& stop, const std::function<void(Journal&)>& work);
  void with_job(const SourceFile& source, int64_t priority, ProgressTracker::Entry& progress,
                const Stop& stop, const std::function<void(FileJob&)>& work);
  void compute_sha256(FileJob& job, const Stop& stop);
  std::string sha256_of(const Item& item, const Stop& stop);
  void store_batch(std::vector<Item*> batch, const Stop& stop);
  void send_batch_by_xet(std::span<Item* const> batch, const Stop& stop);
  void send_batch_by_lfs(std::span<Item* const> batch, const Stop& stop);
  bool try_xet(const std::function<void()>& send, const Stop& stop);
  bool should_use_xet(const Journal::Facts& facts, const Stop& stop);
  XetState find_xet_state(const Stop& stop);

  const Destination& destination_;
  HubSession& session_;
  Transport wanted_;
  XetTransport xet_;
  Semaphore transport_lock_{1};
  XetState xet_state_ = XetState::unknown;
  Semaphore hashing_;
  std::atomic<int64_t> kept_bytes_ = 0;
  std::atomic<bool> warned_of_disk_ = false;
};

}  // namespace zrun::hub
