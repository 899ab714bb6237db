#include "hub_upload/up/preupload.h"

#include <fcntl.h>

#include "core/hash.h"
#include "hub_upload/storage.h"

namespace zrun::hub {
namespace {

bool is_denial(const HttpResponse& response) { return response.status >= 401 && response.status <= 403; }

bool lacks_revision(const HttpResponse& response) {
  return response.header("x-error-code") == "RevisionNotFound";
}

// The Hub does not distinguish a missing repository from one that is hidden from this token.
bool lacks_repo(const HttpResponse& response) {
  return (response.status == 401 || response.status == 404) && !lacks_revision(response);
}

void require_permitted(const Repo& repo, const std::string& action, const HttpResponse& response) {
  if (response.status == 402) {
    const std::string_view advice =
        repo.id().type == "space" ? "the account's plan does not include this; a static Space is free, and "
                                    "can be created on the Hub first"
                                  : "the account's plan does not include this; check its billing on the Hub";
    throw InputError("{}", RequestError(action, response, advice).what());
  }
  if (is_denial(response)) {
    throw InputError("{}", RequestError(action, response, repo.token_advice("write there")).what());
  }
  require_ok(action, response);
}

// A marker file that exists from the request for a private repository until the repository is seen to be
// private. Without it, a rerun could not tell a repository that was created public by mistake from one that
// its owner made public.
class PrivacyRequest {
 public:
  explicit PrivacyRequest(const Repo& repo)
      : path_(repo.session().settings().journal_folder /
              (to_hex(sha256(to_lower_ascii(repo.web_url()))) + ".private")) {}

  bool is_open() const { return local_files().exists(path_); }

  // An unwritable disk must not stop an upload. The journals will warn about it.
  void open() const {
    try {
      make_private_folder(path_.parent_path());
    } catch (const Error&) {
      return;
    }
    Descriptor::open(path_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW, 0600);
  }

  void close() const {
    std::error_code missing;
    std::filesystem::remove(path_, missing);
  }

 private:
  Path path_;
};

void create_as_asked(const Repo& repo, bool is_public, const Stop& stop) {
  const PrivacyRequest request(repo);
  if (!is_public) request.open();
  try {
    create_repo(repo, is_public, stop);
  } catch (const InputError&) {
    request.close();  // Creation was refused, so a later repository of that name is not ours.
    throw;
  }
}

// Other errors pass, because servers that imitate the Hub may lack the call.
void require_not_denied(const Repo& repo, const std::string& action, const std::string& url,
                        const Stop& stop) {
  const HttpResponse response = repo.session().call_with_token(action, {.url = url}, stop);
  if (is_denial(response)) require_permitted(repo, action, response);
}

void create_branch(const Destination& destination, const Stop& stop) {
  const Repo& repo = destination.repo;
  const std::string action = "create the branch " + in_quotes(destination.revision);
  const HttpRequest request = json_request(repo.api_url("branch", destination.revision), Json::object());
  const HttpResponse response = repo.session().call_with_token(action, request, stop);
  if (response.status != 409) require_permitted(repo, action, response);
}

void warn_of_quota(ProgressTracker& tracker, int64_t total_bytes) {
  if (total_bytes <= free_private_bytes) return;
  tracker.notify(
      warning("these files have {:.1f} GB, and a free account may keep {} GB in private "
              "repositories; without a paid plan, upload fewer or use a public repository",
              static_cast<double>(total_bytes) / 1e9, free_private_bytes / 1'000'000'000));
}

std::string_view visibility(bool is_public) { return is_public ? "public" : "private"; }

void preview_new_repo(const Repo& repo, bool is_public, const Stop& stop) {
  ProgressTracker& tracker = repo.session().tracker();
  if (repo.session().settings().token.empty()) {
    tracker.notify(warning("there is no token, so a private repository counts as missing"));
  } else {
    require_not_denied(repo, "sign in", repo.session().settings().endpoint + "/api/whoami-v2", stop);
  }
  tracker.notify(fmt::format("would create the {} repository {}", visibility(is_public), repo.id().name));
}

void check_visibility(const Repo& repo, const Revision& head, const UploadRequest& options, bool is_new) {
  const PrivacyRequest request(repo);
  if (!options.dry_run && (head.is_private || options.make_public)) request.close();
  if (head.is_private != options.make_public) return;
  const std::string& name = repo.id().name;
  if (head.is_private) return repo.session().tracker().notify(note("{} stays private", name));
  const bool came_out_public = is_new || request.is_open();
  if (came_out_public || options.insists_on_private) {
    throw NotPrivate(
        "{} was to be private, but {} public, so nothing was sent; make it private at {}/settings, or use {}",
        name, came_out_public ? "the Hub made it" : "it is", repo.web_url(), options.public_switch);
  }
  repo.session().tracker().notify(
      warning("{} is public, so anyone can read these files; {} silences this", name, options.public_switch));
}

}  // namespace

bool create_repo(const Repo& repo, bool is_public, const Stop& stop) {
  const std::vector<std::string_view> parts = path_parts(repo.id().name);
  Json body{{"organization", parts[0]},
            {"name", parts[1]},
            {"type", repo.id().type},
            {"visibility", visibility(is_public)}};
  if (repo.id().type == "space") body["sdk"] = "gradio";  // Required. The Space's README.md can change it.
  const std::string action = "open or create " + repo.id().name;
  HubSession& session = repo.session();
  const HttpResponse response = session.call_with_token(
      action, json_request(session.settings().endpoint + "/api/repos/create", body), stop);
  if (response.status != 409) require_permitted(repo, action, response);
  return response.ok();
}

std::optional<Revision> open_for_writing(const Destination& destination, const UploadRequest& options,
                                         int64_t total_bytes, const Stop& stop) {
  const Repo& repo = destination.repo;
  ProgressTracker& tracker = repo.session().tracker();
  HttpResponse answer = repo.request_revision(destination.revision, stop);
  const bool is_to_pull_request = destination.revision.starts_with("refs/pr/");
  const bool is_new = lacks_repo(answer) && !is_to_pull_request;
  if (is_new) {
    if (!options.make_public) warn_of_quota(tracker, total_bytes);
    if (options.dry_run) {
      preview_new_repo(repo, options.make_public, stop);
      return std::nullopt;
    }
    create_as_asked(repo, options.make_public, stop);
    answer = repo.request_revision(destination.revision, stop);
    if (lacks_repo(answer)) repo.revision_in(answer);  // It exists, but not for this token.
    tracker.notify(
        fmt::format("created the {} repository {}", visibility(options.make_public), repo.id().name));
  }
  // The author of a pull request may add to it without the right to write to the repository.
  if (!destination.pull_request && !is_to_pull_request && !repo.session().settings().token.empty()) {
    require_not_denied(repo, "write to " + repo.id().name, repo.api_url("auth-check/write"), stop);
  }

  const bool needs_branch =
      lacks_revision(answer) && !destination.pull_request && !destination.revision.starts_with("refs/");
  // Creating a branch is a write, so it comes after the visibility check.
  Revision head = needs_branch ? repo.revision("main", stop) : repo.revision_in(answer);
  if (!is_new && head.is_private) warn_of_quota(tracker, total_bytes);
  check_visibility(repo, head, options, is_new);
  if (needs_branch) {
    if (!options.dry_run) create_branch(destination, stop);
    tracker.notify(fmt::format("{} the branch {}", options.dry_run ? "would create" : "created",
                               in_quotes(destination.revision)));
  }
  return head;
}

}  // namespace zrun::hub
