// Uploads to the Hugging Face Hub. This header alone needs only zrun::hub.
#pragma once

#include <zrun/error.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace zrun {

struct FileProgress {
  std::string path{};         // In the repository.
  std::string_view phase{};   // One lower-case word for display, such as "hashing". It lives for ever.
  std::int64_t done_bytes{};  // In this phase. It decreases when a part must be sent again.
  std::int64_t size_bytes{};
  std::int64_t kept_bytes{};  // The part of done_bytes that did not have to be sent; leave it out of rates.
};

struct TransferProgress {
  std::vector<FileProgress> active{};
  FileProgress total{};  // Its size is 0 until the files are known.
  std::int64_t files_done{};
  std::int64_t files{};
  std::string trouble{};  // Why a request keeps failing while nothing arrives. Empty if all is well.
};

// How large files are uploaded. `automatic` is Xet where the Hub offers it, else LFS.
enum class Transport { automatic, xet, lfs };

// These mean what zupload's flags mean, and messages call them by the flags' names.
struct UploadOptions {
  std::string path_in_repo{};
  std::string repo_type = "model";  // Or "dataset" or "space".
  std::string revision = "main";    // A branch. It is created if it is missing.
  std::string commit_message = "Upload with zupload";
  // Patterns of paths below the source, in which "*" also matches "/". No `include` means all files.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  // Remote files below `path_in_repo` that match, and are not uploaded, are removed.
  std::vector<std::string> delete_patterns{};
  bool make_public = false;  // Of a new repository.
  bool create_pull_request = false;
  bool dry_run = false;
  bool insists_on_private = false;  // As --private: nothing is written to a repository that is public.

  // Where empty, as the official client finds them: HF_ENDPOINT, and HF_TOKEN or the token file.
  std::string endpoint{};
  std::string token{};
  Transport transport = Transport::automatic;
  int connections = 16;                            // The most at once, from 1 to 64.
  double limit_bytes_per_s = 0;                    // 0 is no limit.
  std::chrono::duration<double> timeout{30.0};     // A connection that is silent this long is replaced.
  std::chrono::duration<double> retry_for{900.0};  // The upload fails after this long without progress.

  // Both run on the calling thread only. `notify` receives notes and warnings of one line each. `progress`
  // runs ten times a second, also while nothing moves, and once at the end. If either throws, the upload
  // stops, neither is called again, and the exception leaves upload().
  std::function<void(const std::string&)> notify{};
  std::function<void(const TransferProgress&)> progress{};
  // A request, from any thread, makes upload() throw an Error with ExitStatus::try_again.
  std::stop_token stop{};
};

// A file is ignored if the repository's .gitignore excludes it.
enum class FileAction { added, updated, unchanged, deleted, ignored };

struct FileOutcome {
  std::string path{};  // In the repository.
  std::int64_t size_bytes{};
  FileAction action = FileAction::added;
};

struct UploadResult {
  std::string commit{};  // That holds the files; empty after a dry run.
  bool committed = false;
  std::string url{};  // Of the pull request, else of the new commit, else of the repository.
  std::vector<FileOutcome> files{};
  std::int64_t sent_bytes{};  // Of large files, as compressed, and with any repeats.
  std::int64_t kept_bytes{};  // Of large files, that had arrived before.
  std::int64_t retries{};
};

// Sends a folder or a file to `repo`, ORG/REPO, which is created if it is missing. Makes one commit, several
// for a very large folder, or none if the repository already holds the files. Whatever ends it early, the
// same call resumes it, in any process, from a journal in $XDG_STATE_HOME/zrun or
// ~/.local/state/zrun. A stop that comes very late may find the commit made.
//
// Ownership and threads: it blocks, and its threads have ended when it returns or throws, so it keeps nothing
// of its arguments. To stop, it waits only for a read of the disk or a name server's answer. Different
// uploads may run at once. A closed connection raises no SIGPIPE in the program.
//
// Errors: Error, with bad_input for a wrong argument, file or token, and try_again for a network that stays
// down or a file that keeps changing. No message holds the token.
UploadResult upload(const std::filesystem::path& source, const std::string& repo,
                    const UploadOptions& options = {});

}  // namespace zrun
