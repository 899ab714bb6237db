#pragma once

#include "hub_upload/up/commit_body.h"
#include "hub_upload/up/selection.h"

namespace zrun::hub {

// Brings the branch, or a pull request, to the wanted state. The Hub may apply a commit and lose the reply,
// so each attempt starts by looking at what is there and names that as its parent.
class Committer {
 public:
  Committer(const Destination& destination, const Selection& selection, std::string message)
      : destination_(destination),
        repo_(destination.repo),
        selection_(selection),
        message_(std::move(message)) {}

  // Every item that is not ignored must have its id. It may be called again after FileChanged.
  UploadResult commit(std::span<const Item> items, const Stop& stop);

 private:
  Listing look_at(const std::string& commit, const Stop& stop) const;
  Listing look_at_new(const std::string& commit, const Stop& stop) const;
  Changes compare(std::span<const Item> items, const std::string& commit, const Listing& listing,
                  const Stop& stop) const;
  bool find_pull_request(std::span<const Item> items, UploadResult& result, const Stop& stop) const;
  bool await_pull_request(std::span<const Item> items, UploadResult& result, const Stop& stop) const;
  void read_back(const Changes& changes, UploadResult& result, const HttpResponse& reply,
                 const Stop& stop) const;

  const Destination& destination_;
  const Repo& repo_;
  const Selection& selection_;
  std::string message_;
  bool may_have_committed_ = false;
};

// Whether the repository's .gitattributes is `local` and the lines that the Hub adds for large files.
bool holds_attributes(const Repo& repo, const std::string& commit, const SourceFile& local, const Stop& stop);

}  // namespace zrun::hub
