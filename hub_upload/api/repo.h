#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hub_upload/api/link.h"
#include "hub_upload/api/names.h"

namespace zrun::hub {

// Digests are in hex.
struct RemoteFile {
  int64_t size = 0;
  std::string blob_id;
  std::string sha256;  // Only a large file has one; its blob id is that of a pointer.
};

// By path.
using Listing = std::map<std::string, RemoteFile>;

struct Revision {
  std::string commit;
  bool is_private = false;
  std::vector<std::string> paths;  // Of its files, as far as the Hub names them unasked.
};

HttpRequest json_request(std::string url, const Json& body);

// The addresses of one repository, and the calls that read it.
class Repo {
 public:
  Repo(Link& link, RepoId id);

  Link& link() const { return link_; }
  const RepoId& id() const { return id_; }
  const std::string& web_url() const { return web_url_; }
  std::string api_url(std::string_view call) const;
  std::string api_url(std::string_view call, std::string_view revision) const;
  std::string file_url(std::string_view revision, std::string_view path) const;

  // Not ok if the repository or the revision is missing, or hidden from this token.
  HttpResponse ask_for_revision(const std::string& revision, const Stop& stop) const;
  Revision revision_in(const HttpResponse& response) const;
  Revision revision(const std::string& name, const Stop& stop) const {
    return revision_in(ask_for_revision(name, stop));
  }

  // Of a list that the Hub sends in pages.
  void for_each_entry(const std::string& action, const std::string& first_url, const Stop& stop,
                      const std::function<void(const Json&)>& take) const;

  Listing list(const std::string& revision, const Stop& stop) const;
  // Those of `paths` that are files.
  Listing look_up(const std::string& revision, const std::vector<std::string>& paths, const Stop& stop) const;
  std::string read_small_file(const std::string& revision, const std::string& path, const Stop& stop) const;

  // The way out of a 401 or 403.
  std::string token_advice(std::string_view needed_right) const;

 private:
  Link& link_;
  RepoId id_;
  std::string web_url_;
};

}  // namespace zrun::hub
