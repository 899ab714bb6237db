#include "runtime/session/checkpoints/shared_folder_check.h"

#include <thread>

#include "comm/every_rank.h"
#include "core/stopwatch.h"

namespace zrun {
namespace {

// A host may have looked for output_dir before rank 0 made it, and remember that it was missing. Listing its
// parent makes an NFS client ask again, and FUSE mounts mostly forget within a second.
bool appears(FileSystem& files, const Path& file, const Path& output_dir) {
  constexpr double timeout_s = 3;
  for (const Stopwatch watch; !files.exists(file);
       std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    if (watch.seconds() > timeout_s) return false;
    std::error_code unreadable;
    const std::filesystem::directory_iterator listing(std::filesystem::absolute(output_dir).parent_path(),
                                                      unreadable);
  }
  return true;
}

void try_a_save(OutputFolder& folder, FileSystem& files, JobControl& job) {
  constexpr std::string_view own_bytes = "written\n";
  const std::string name = text_from_first_rank(job, [&] {
    std::string begun = folder.begin_staging(0);
    write_file(files, folder.staging(begun) / "probe", std::string(own_bytes.size() * job.ranks(), ' '));
    return begun;
  });
  const Path probe = folder.staging(name) / "probe";
  std::unique_ptr<File> file;
  on_every_rank(job, [&] {
    if (!appears(files, probe, folder.path())) {
      throw InputError("it does not see output_dir {}; put that on a file system that all hosts share",
                       folder.path().string());
    }
    file = files.open(probe, OpenMode::update);
  });
  // All write before any syncs, so that each host's copy of the file lacks the others' bytes.
  on_every_rank(job, [&] { file->write_at(std::ssize(own_bytes) * job.rank(), bytes_of(own_bytes)); });
  on_every_rank(job, [&] { std::exchange(file, nullptr)->sync(); });
  on_first_rank(job, [&] {
    if (read_file(files, probe, gibi).find(' ') != std::string::npos) {
      throw InputError(
          "the file system of output_dir {} loses data when several hosts write parts of one file, as mounts "
          "of "
          "object stores do; use one such as NFS or Lustre, or train on one host",
          folder.path().string());
    }
    files.rename(folder.staging(name), folder.staging(name + "-renamed"));
  });
}

}  // namespace

void check_shared_folder(OutputFolder& folder, FileSystem& files, JobControl& job) {
  std::optional<Error> failure;
  try {
    try_a_save(folder, files, job);
  } catch (const SharedError& error) {
    failure = error;
  }
  on_first_rank(job, [&] { folder.discard_staging(); });
  if (!failure) return;
  const bool has_advice = failure->status() == ExitStatus::bad_input;
  throw SharedError(ExitStatus::bad_input,
                    (has_advice ? "" : "output_dir is not usable: ") + std::string(failure->what()));
}

}  // namespace zrun
