#include "hub_upload/down/downloads.h"

#include "core/file_operations.h"

namespace zrun::hub {

HubSettings for_reading(HubSettings settings) {
  if (!settings.send_token_to_read) {
    settings.token.clear();
    settings.token_file.reset();
  }
  settings.network.idle_timeout_s =
      settings.download_idle_timeout_s.value_or(settings.network.idle_timeout_s);
  return settings;
}

Listing list_for_download(const Repo& repo, const std::string& commit, const Stop& stop) {
  constexpr int64_t max_download_bytes = 4096 * gibi;
  const auto is_unsafe = [](std::string_view part) {
    return part.empty() || part == "." || part == ".." || to_lower_ascii(part) == ".git" ||
           part.find('\0') != std::string_view::npos;
  };
  Listing listing = repo.list(commit, stop);
  for (const auto& [path, file] : listing) {
    if (std::ranges::any_of(path_parts(path), is_unsafe)) {
      throw_bad_reply("list " + repo.id().name, "has the unsafe path " + in_quotes(path));
    }
    if (file.size < 0 || file.size > max_download_bytes) {
      throw_bad_reply("list " + repo.id().name, "has no usable size for " + in_quotes(path));
    }
  }
  return listing;
}

bool has_digest(const RemoteFile& file) {
  return file.sha256.empty() ? is_git_id(file.blob_id) : is_hex(file.sha256, 64);
}

void require_digest(const Repo& repo, const std::string& path, const RemoteFile& file) {
  if (has_digest(file)) return;
  throw InputError("the Hub gives no digest for {}; if {} is gated, accept its terms at {}, and {}",
                   in_quotes(path), repo.id().name, repo.web_url(), repo.token_advice("read it"));
}

void fetch_all(ProgressTracker& tracker, std::span<const Download> downloads, const Path& folder,
               std::string_view disk_space_advice, const Stop& stop,
               const std::function<void(const Download&, ProgressTracker::Entry&, const Stop&)>& fetch) {
  int64_t total_bytes = 0;
  int64_t needed_bytes = 0;
  for (const Download& download : downloads) {
    total_bytes += download.remote.size;
    needed_bytes += missing_bytes(download);
  }
  require_space(local_files(), folder, needed_bytes, "the download", disk_space_advice);
  tracker.set_phase("fetching");
  tracker.expect_files(std::ssize(downloads), total_bytes);
  parallel_for(downloads.size(), downloads_at_once, stop, [&](size_t index, const Stop& file_stop) {
    ProgressTracker::Entry progress(tracker, downloads[index].path_in_repo, downloads[index].remote.size);
    fetch(downloads[index], progress, file_stop);
    progress.finish();
  });
}

}  // namespace zrun::hub
