#include "hub_upload/self_test/self_test.h"

#include <openssl/rand.h>

#include <cstdlib>

#include "core/hash.h"
#include "hub_upload/pull.h"
#include "hub_upload/storage.h"
#include "hub_upload/up/commit_body.h"
#include "hub_upload/up/preupload.h"

namespace zrun::hub {
namespace {

constexpr int64_t sample_file_bytes = 3 * mebi;

class ScratchFolder {
 public:
  ScratchFolder() {
    std::error_code unusable;
    std::string name = std::filesystem::temp_directory_path(unusable) / "zupload-self-test-XXXXXX";
    if (unusable || ::mkdtemp(name.data()) == nullptr) {
      throw SystemError("cannot create a temporary folder; check TMPDIR");
    }
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

 private:
  Path path_;
};

// The checks that use whole uploads and downloads, as a user would.
class RoundTrips {
 public:
  RoundTrips(const Repo& repo, Path scratch, Findings& findings, Stop stop)
      : repo_(repo),
        settings_(repo.session().settings()),
        scratch_(std::move(scratch)),
        findings_(findings),
        stop_(std::move(stop)) {}

  void check_xet() {
    std::string content = random_bytes(sample_file_bytes);
    const bool has_arrived = findings_.check("upload by Xet", [&] {
      send({{"xet.bin", content}, {"one.bin", random_bytes(1000)}, {"two.bin", random_bytes(2000)}},
           Transport::xet);
      return "a large file and two that share a xorb came back unchanged";
    });
    if (!has_arrived) return;
    findings_.attempt("edited file", [&] {
      content.replace(mebi, kibi, random_bytes(kibi));
      const int64_t sent_bytes = send({{"xet.bin", content}}, Transport::xet).sent_bytes;
      findings_.answer(
          "edited file", sent_bytes < sample_file_bytes,
          fmt::format("cost {} of {}", format_bytes(sent_bytes), format_bytes(sample_file_bytes)),
          "was sent whole");
    });
  }

  void check_lfs_and_storage() {
    const std::string content = random_bytes(sample_file_bytes);
    const bool has_arrived = findings_.check("upload by LFS", [&] {
      send({{"lfs.bin", content},
            {"three.bin", random_bytes(1000)},
            {"four.bin", random_bytes(2000)},
            {"note.txt", "zupload\n"}},
           Transport::lfs);
      return "three large files and a text came back unchanged";
    });
    if (!has_arrived) return;
    findings_.attempt("used storage", [&] {
      const Storage storage = ask_for_storage(settings_, repo_.id(), true, {.stop = stop_});
      const std::string text = fmt::format(
          "the account has {} in private repositories; its limit is {}", format_bytes(storage.used_bytes),
          storage.limit_bytes ? format_bytes(*storage.limit_bytes) : "unknown");
      findings_.answer("used storage", storage.used_bytes >= sample_file_bytes, text,
                       text + "; the new files do not count yet");
    });
    findings_.check("freeing storage", [&] { return free_one(to_hex(sha256(content))); });
  }

 private:
  UploadRequest request() const {
    UploadRequest options;
    options.repo_name = repo_.id().name;
    options.repo_type = repo_.id().type;
    options.insists_on_private = true;
    return options;
  }

  // Uploads the files, and downloads them again.
  UploadResult send(const std::map<std::string, std::string>& files, Transport transport) {
    UploadRequest options = request();
    options.transport = transport;
    options.source = scratch_ / fmt::format("sent-{}", ++uploads_);
    local_files().make_folders(options.source);
    PullOptions back{.repo = repo_.id(),
                     .folder = scratch_ / fmt::format("received-{}", uploads_),
                     .is_into_own_folder = true};
    for (const auto& [name, content] : files) {
      write_file(local_files(), options.source / name, content);
      back.filter.include.push_back(name);
    }
    UploadResult result = upload(settings_, options, {.stop = stop_});
    pull(settings_, back, {.stop = stop_});
    for (const auto& [name, content] : files) {
      if (read_file(local_files(), back.folder / name, gibi) != content) {
        throw SystemError("{} came back changed", name);
      }
    }
    return result;
  }

  std::string free_one(const std::string& digest) {
    UploadRequest options = request();
    options.texts["note.txt"] = "zupload has removed lfs.bin\n";
    options.removed = {"lfs.bin"};
    const std::string commit = upload(settings_, options, {.stop = stop_}).commit;
    const int64_t freed_bytes = free_large_files(settings_, repo_.id(), {digest}, {.stop = stop_}).bytes;
    if (freed_bytes != sample_file_bytes) {
      throw SystemError("the Hub does not list a deleted file's object, so it cannot be freed");
    }
    if (free_large_files(settings_, repo_.id(), {digest}, {.stop = stop_}).bytes != 0) {
      throw SystemError("the Hub still lists an object that it was told to delete");
    }
    if (repo_.revision("main", stop_).commit != commit) {
      throw SystemError("deleting an object has changed the branch");
    }
    pull(settings_, {.repo = repo_.id(), .folder = scratch_ / "rest", .is_into_own_folder = true},
         {.stop = stop_});
    return "a deleted file's object was removed, and the other files still download";
  }

  const Repo& repo_;
  const HubSettings& settings_;
  Path scratch_;
  Findings& findings_;
  Stop stop_;
  int uploads_ = 0;
};

// This refusal is what prevents a duplicate commit after a lost reply.
std::string try_stale_parent(const Destination& destination, const std::string& parent, const Stop& stop) {
  const std::string text = "never committed\n";
  const Item item{.source = {"stale.txt", "stale.txt", {.size = std::ssize(text)}, nullptr, &text}};
  const HttpResponse response = destination.repo.session().call_with_token(
      "commit",
      {.method = "POST",
       .url = destination.write_url("commit"),
       .headers = {{"content-type", "application/x-ndjson"}},
       .body = commit_body({.writes = {&item}}, "Try a stale parent", parent, stop)},
      stop);
  if (response.status != 412) {
    throw SystemError("a commit on an old parent should get 412, but {}", explain(response));
  }
  return "a commit on an old parent is refused";
}

void run_checks(const Repo& repo, const Path& scratch, Findings& findings, const Stop& stop) {
  const Destination destination{repo, "main"};
  Revision first;
  const bool is_private = findings.check("private repository", [&] {
    first = repo.revision("main", stop);
    if (!first.is_private) throw SystemError("the Hub made it public, so nothing was sent");
    return fmt::format("created, with {} ids", is_hex(first.commit, 64) ? "SHA-256" : "SHA-1");
  });
  if (!is_private) return;
  RoundTrips round_trips(repo, scratch, findings, stop);
  if (check_xet_store(destination, findings, stop)) round_trips.check_xet();
  round_trips.check_lfs_and_storage();
  check_multipart(destination, findings, stop);
  findings.attempt("stale parent", [&] {
    if (repo.revision("main", stop).commit == first.commit) return;  // No upload has worked.
    findings.add({"stale parent", Finding::Verdict::ok, try_stale_parent(destination, first.commit, stop)});
  });
}

// It cannot be stopped, because the repository would be left behind.
Finding remove_repo(const Repo& repo) {
  const std::vector<std::string_view> parts = path_parts(repo.id().name);
  const std::string action = "remove " + repo.id().name;
  HttpRequest request =
      json_request(repo.session().settings().endpoint + "/api/repos/delete",
                   {{"organization", parts[0]}, {"name", parts[1]}, {"type", repo.id().type}});
  request.method = "DELETE";
  try {
    const HttpResponse response = repo.session().call_with_token(action, request, {});
    // After a lost reply, the retry finds the repository already gone.
    if (response.header("x-error-code") != "RepoNotFound") require_ok(action, response);
    return {"removal", Finding::Verdict::ok, "removed " + repo.id().name};
  } catch (const Error& error) {
    return {"removal", Finding::Verdict::failed,
            fmt::format("{}; remove it at {}/settings", error.what(), repo.web_url())};
  }
}

}  // namespace

void Findings::answer(std::string name, bool is_best, std::string if_so, std::string if_not) {
  add({std::move(name), is_best ? Finding::Verdict::ok : Finding::Verdict::note,
       is_best ? std::move(if_so) : std::move(if_not)});
}

bool Findings::attempt(const std::string& name, const std::function<void()>& work) {
  tracker_.notify("checking: " + name);
  try {
    work();
    return true;
  } catch (const Error& error) {
    throw_if_stopped(stop_);
    add({name, Finding::Verdict::failed, error.what()});
    return false;
  }
}

bool Findings::check(const std::string& name, const std::function<std::string()>& work) {
  return attempt(name, [&] { add({name, Finding::Verdict::ok, work()}); });
}

std::string random_bytes(int64_t size) {
  std::string bytes(size, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bytes.data()), static_cast<int>(size)) != 1) {
    throw SystemError("OpenSSL gives no random bytes");
  }
  return bytes;
}

std::vector<Finding> self_test(const HubSettings& settings, const RepoId& repo_id, const Observer& observer) {
  constexpr double max_retry_s = 20;
  require_valid(repo_id, "main");
  if (settings.token.empty()) {
    throw InputError(
        "the self-test needs a token that may create and remove a repository; set HF_TOKEN, or run 'hf auth "
        "login'");
  }
  const ScratchFolder scratch;
  HubSettings own = settings;
  own.journal_folder = scratch.path() / "journals";
  own.retry_for_s = std::min(own.retry_for_s, max_retry_s);
  own.send_token_to_read = true;
  return with_repo(own, repo_id, observer, [&](const Repo& repo, const Stop& stop) {
    ProgressTracker& tracker = repo.session().tracker();
    // The repository may be removed later only if the Hub confirms that this call has created it.
    if (repo.request_revision("main", stop).ok()) {
      throw InputError("{} exists, and the self-test removes its repository; name a new one", repo_id.name);
    }
    if (!create_repo(repo, false, stop)) {
      throw InputError(
          "{} exists, perhaps from this test if a reply was lost; look at {}/settings, and name a new one",
          repo_id.name, repo.web_url());
    }
    tracker.notify(
        fmt::format("created {}; if the test is interrupted, check that it is gone", repo_id.name));
    Findings findings(tracker, stop);
    try {
      run_checks(repo, scratch.path(), findings, stop);
    } catch (...) {
      tracker.notify(remove_repo(repo).text);
      throw;
    }
    findings.add(remove_repo(repo));
    return findings.all();
  });
}

}  // namespace zrun::hub
