#pragma once

#include <map>
#include <string>
#include <vector>

#include "hub_upload/api/hub_session.h"
#include "hub_upload/api/names.h"

namespace zrun::hub {

// Digests are in hex.
struct RemoteFile {
  int64_t size = 0;
  std::string blob_id;
  std::string sha256;  // Set only for a large file, whose blob id is that of its LFS pointer.
};

// By path.
using Listing = std::map<std::string, RemoteFile>;

struct Revision {
  std::string commit;
  bool is_private = false;
  std::vector<std::string> paths;  // Its files. The Hub may truncate this list.
};

HttpRequest json_request(std::string url, const Json& body);

// The URLs of one repository, and the API calls that read it.
class Repo {
 public:
  Repo(HubSession& session, RepoId id);

  HubSession& session() const { return session_; }
  const RepoId& id() const { return id_; }
  const std::string& web_url() const { return web_url_; }
  std::string api_url(std::string_view call) const;
  std::string api_url(std::string_view call, std::string_view revision) const;
  std::string file_url(std::string_view revision, std::string_view path) const;

  // The response is an error if the repository or the revision is missing, or hidden from this token.
  HttpResponse request_revision(const std::string& revision, const Stop& stop) const;
  Revision revision_in(const HttpResponse& response) const;
  Revision revision(const std::string& name, const Stop& stop) const {
    return revision_in(request_revision(name, stop));
  }

  // Visits each entry of a paginated list.
  void for_each_entry(const std::string& action, const std::string& first_url, const Stop& stop,
                      const std::function<void(const Json&)>& take) const;

  Listing list(const std::string& revision, const Stop& stop) const;
  // Returns those of `paths` that exist as files.
  Listing look_up(const std::string& revision, const std::vector<std::string>& paths, const Stop& stop) const;
  std::string read_small_file(const std::string& revision, const std::string& path, const Stop& stop) const;

  // Advice for the user after a 401 or 403.
  std::string token_advice(std::string_view needed_right) const;

 private:
  HubSession& session_;
  RepoId id_;
  std::string web_url_;
};

// Returns work(repo, stop), which runs in a new session on another thread and reports to `observer`.
template <class Work>
auto with_repo(const HubSettings& settings, const RepoId& id, const Observer& observer, const Work& work) {
  std::invoke_result_t<Work, Repo, Stop> result;
  ProgressTracker tracker;
  tracker.run(observer, [&](const Stop& stop) {
    HubSession session(settings, tracker);
    result = work(Repo(session, id), stop);
  });
  return result;
}

}  // namespace zrun::hub
