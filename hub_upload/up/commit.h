#pragma once

#include "hub_upload/api/hub_session.h"
#include "hub_upload/up/commit_limits.h"
#include "hub_upload/up/preupload.h"
#include "hub_upload/up/selection.h"

namespace zrun::hub {

// Brings the branch, or a pull request, to the wanted state. The Hub may apply a commit and lose the reply,
// so each attempt first lists the current state and names it as the parent commit. Changes that are too large
// for one commit are split into parts.
class Committer {
 public:
  Committer(const Destination& destination, const Selection& selection, const UploadRequest& options,
            const std::vector<Item>& items, Stop stop)
      : destination_(destination),
        repo_(destination.repo),
        selection_(selection),
        options_(options),
        items_(items),
        stop_(std::move(stop)),
        message_(trim(options.commit_message)) {}

  // Every item that is not ignored must have its id. It may be called again after FileChanged.
  UploadResult commit();

  bool has_committed_parts() const { return parts_made_ > 0; }

 private:
  std::string head_commit() const;
  Listing list_relevant_files(const std::string& commit) const;
  Listing list_changed_files(const std::string& commit, const Changes& changes) const;
  Changes compare(const std::string& commit, const Listing& listing) const;
  std::string message_of_part(int number) const;
  bool commit_parts(const Changes& changes, const Listing& before, Retry& retry);
  void handle_failed_commit(const HttpResponse& reply, const Changes& part, bool is_divisible, Retry& retry);
  bool is_start_of_upload(const std::string& commit) const;
  bool find_pull_request();
  void await_pull_request();
  void continue_in_pull_request(int64_t number);
  void read_back(const Changes& changes, const HttpResponse& reply);

  Destination destination_;  // It becomes the pull request's own ref once that exists.
  const Repo& repo_;
  const Selection& selection_;
  const UploadRequest& options_;
  const std::vector<Item>& items_;
  Stop stop_;
  std::string message_;
  UploadResult result_;
  std::string pull_request_url_;
  int64_t max_files_ = usual_files_per_commit;
  int parts_made_ = 0;
  bool is_in_parts_ = false;
  bool may_have_committed_ = false;
};

// Returns what an upload would change in `commit`, or in a new repository. It reads a file only if the remote
// file has the same size.
std::vector<FileOutcome> preview_changes(const Destination& destination,
                                         const std::optional<std::string>& commit, const Selection& selection,
                                         std::span<const Item> items, const Stop& stop);

}  // namespace zrun::hub
