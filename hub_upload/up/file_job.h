#pragma once

#include "hub_upload/api/repo.h"
#include "hub_upload/up/journal.h"

namespace zrun::hub {

// The branch that an upload is for.
struct Destination {
  Repo repo;
  std::string revision;
  bool pull_request = false;

  // With the query that lets someone who may not write to the branch prepare a pull request.
  std::string write_url(std::string_view call) const {
    return repo.api_url(call, revision) + (pull_request ? "?create_pr=1" : "");
  }
};

// One large file on its way to the Hub's storage, as either transport sees it.
struct FileJob {
  Link& link;
  const SourceFile& source;
  const File& file;
  Journal& journal;
  ProgressBoard::Line& line;
  int64_t place_in_queue;
  // Bytes that did not have to be sent, because an earlier run had.
  std::atomic<int64_t> kept_bytes = 0;

  int64_t size() const { return source.stamp.size; }
  std::string name() const { return printable_line(source.path_in_repo); }
  std::string action() const { return "send " + name(); }
  void say(std::string_view news) const { link.board().say(fmt::format("{}: {}", name(), news)); }

  // For a file whose bytes differ from what was read before, although its stamp is the same.
  [[noreturn]] void start_over() const {
    journal.record_source();
    throw FileChanged(source.path);
  }

  void begin_sending(int64_t journalled_bytes) {
    kept_bytes = journalled_bytes;
    line.begin_transfer("sending", journalled_bytes);
    if (journalled_bytes > 0) {
      say(fmt::format("kept {} of {} from an earlier run", format_bytes(journalled_bytes),
                      format_bytes(size())));
    }
  }
};

}  // namespace zrun::hub
