#pragma once

#include "hub_upload/api/repo.h"
#include "hub_upload/up/journal.h"

namespace zrun::hub {

// The branch that an upload is for.
struct Destination {
  Repo repo;
  std::string revision;
  bool pull_request = false;

  // For a pull request, the URL has a query that lets users without write access prepare it.
  std::string write_url(std::string_view call) const {
    return repo.api_url(call, revision) + (pull_request ? "?create_pr=1" : "");
  }
};

// The upload of one large file to the Hub's storage, by either transport.
struct FileJob {
  HubSession& session;
  const SourceFile& source;
  const File& file;
  Journal& journal;
  ProgressTracker::Entry& progress;
  int64_t priority;
  // Bytes that did not have to be sent, because an earlier run had.
  std::atomic<int64_t> kept_bytes = 0;

  int64_t size() const { return source.stamp.size; }
  std::string name() const { return printable_line(source.path_in_repo); }
  std::string action() const { return "send " + name(); }
  void notify(std::string_view message) const {
    session.tracker().notify(fmt::format("{}: {}", name(), message));
  }

  // Call this when a file's bytes differ from an earlier read although its stamp is the same.
  [[noreturn]] void start_over() const {
    journal.record_source();
    throw FileChanged(source.path);
  }

  void begin_sending(int64_t journalled_bytes) {
    kept_bytes = journalled_bytes;
    progress.begin_transfer("sending", journalled_bytes);
    if (journalled_bytes > 0) {
      notify(fmt::format("kept {} of {} from an earlier run", format_bytes(journalled_bytes),
                         format_bytes(size())));
    }
  }
};

}  // namespace zrun::hub
