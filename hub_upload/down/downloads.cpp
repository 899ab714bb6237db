#include "hub_upload/down/downloads.h"

#include "core/file_operations.h"
#include "hub_upload/api/digests.h"

namespace zrun::hub {
namespace {

constexpr int64_t part_bytes = 8 * mebi;
constexpr char arrived = '#';

// The format version is in the file names. The map has one byte for each part. It is only a hint, because the
// digest is checked at the end.
Path data_path(const Download& download) { return download.partial_stem.string() + ".zrun-v1-data"; }
Path map_path(const Download& download) { return download.partial_stem.string() + ".zrun-v1-parts"; }

std::string read_map(const Download& download) {
  const int64_t parts = ceil_div(download.remote.size, part_bytes);
  const bool is_begun = local_files().exists(data_path(download)) && local_files().exists(map_path(download));
  std::string map = is_begun ? read_file(local_files(), map_path(download), 64 * mebi) : "";
  map.resize(parts);
  return map;
}

Range range_of(int64_t part, int64_t size) {
  return Range{part * part_bytes, (part + 1) * part_bytes}.overlap({0, size});
}

// Thrown when the server ignores the Range header and sends the whole file.
struct RangesIgnored {};

class FileDownloader {
 public:
  FileDownloader(const Repo& repo, const Download& download, ProgressTracker::Entry& progress)
      : session_(repo.session()),
        download_(download),
        progress_(progress),
        action_("download " + printable_line(download.path_in_repo)),
        advice_(repo.token_advice("read it") + "; a gated model also needs its terms accepted at " +
                repo.web_url()),
        hub_url_(repo.file_url(download.commit, download.path_in_repo)) {}

  // Returns whether the downloaded file has the expected digest.
  bool fetch(const Stop& stop) {
    const std::string map = read_map(download_);
    const int64_t kept_bytes = size() - missing_bytes(download_);
    const OpenMode mode = kept_bytes > 0 ? OpenMode::update : OpenMode::create;
    // A single part cannot be resumed, and maps for thousands of small files would slow the file system.
    if (map.size() > 1) map_ = local_files().open(map_path(download_), mode);
    data_ = local_files().open(data_path(download_), mode);
    if (kept_bytes > 0) {
      notify(
          fmt::format("kept {} of {} from an earlier run", format_bytes(kept_bytes), format_bytes(size())));
    }
    progress_.begin_transfer("fetching", kept_bytes);
    try {
      TaskGroup::run(stop, [&](TaskGroup& group) {
        for (int64_t part = 0; part < std::ssize(map); ++part) {
          if (map[part] == arrived) continue;
          Semaphore::Permit connection = session_.pool().acquire(range_of(part, size()).size(), group.stop());
          group.start([&, part, held = std::move(connection)] {
            fetch_range(range_of(part, size()), group.stop());
            if (map_) map_->write_at(part, std::as_bytes(std::span(&arrived, 1)));
          });
        }
      });
    } catch (const RangesIgnored&) {
      session_.notify_once(
          note("the server does not support range requests, so an interrupted download starts again"));
      progress_.begin_transfer("fetching");
      const Semaphore::Permit connection = session_.pool().acquire(size(), stop);
      fetch_range({0, size()}, stop);
    }
    if (!has_content(*data_, download_.remote, progress_, stop)) return false;
    data_->sync();
    return true;
  }

  void notify(std::string_view message) const {
    session_.tracker().notify(fmt::format("{}: {}", printable_line(download_.path_in_repo), message));
  }

 private:
  int64_t size() const { return download_.remote.size; }

  void fetch_range(Range range, const Stop& stop) {
    constexpr int max_expired_urls = 3;
    ProgressTracker::Part part_progress(progress_, range.size());
    Retry retry(session_, action_, stop);
    int expired_urls = 0;
    std::string expired_url;
    for (int64_t next = range.begin; next < range.end;) {
      const int64_t before = next;
      HttpRequest request = request_for({next, range.end}, next);
      request.url = size() > part_bytes ? address(std::exchange(expired_url, ""), stop) : hub_url_;
      request.on_progress = [&](int64_t /*moved*/) { part_progress.show(next - range.begin, range.size()); };
      const HttpResponse response = session_.send_with_token(retry.adjusted(request), stop);
      if (next < range.end && !takes_ranges_) next = range.begin;
      if (next > before) session_.note_progress();
      if (next == range.end) break;
      if (response.ok()) {
        retry.wait_after({.url = response.url,
                          .network_error = NetworkError::broken,
                          .network_error_text = "the reply was too short"});
      } else if (Retry::is_needed_after(response)) {
        retry.wait_after(response);
      } else if (!session_.is_hub_address(response.url) && ++expired_urls <= max_expired_urls) {
        expired_url = request.url;  // Its signature has expired.
      } else {
        refuse(response);
      }
    }
    part_progress.complete();
  }

  [[noreturn]] void refuse(const HttpResponse& response) const {
    throw RequestError(action_, response, response.status == 401 || response.status == 403 ? advice_ : "");
  }

  // `next` is advanced as bytes are written.
  HttpRequest request_for(Range range, int64_t& next) {
    const bool is_whole = range.size() == size();
    HttpRequest request{.headers = {{"accept-encoding", "identity"}}, .payload_bytes = range.size()};
    if (!is_whole) request.headers["range"] = fmt::format("bytes={}-{}", range.begin, range.end - 1);
    request.receive = [this, range, is_whole, &next](const HttpResponse& head,
                                                     std::span<const std::byte> bytes) {
      if (!is_whole && head.status != 206) {
        takes_ranges_ = false;
        throw RangesIgnored();
      }
      const bool starts_right =
          is_whole || next > range.begin ||
          head.header("content-range").starts_with(fmt::format("bytes {}-", range.begin));
      if (!starts_right || std::ssize(bytes) > range.end - next) {
        throw_bad_reply(action_, "is not the part that was asked for");
      }
      data_->write_at(next, bytes);
      next += std::ssize(bytes);
    };
    return request;
  }

  // Parts are fetched directly from storage, because the Hub limits the request rate. The URL is requested
  // without a range, because the Hub might otherwise sign it for that range only.
  std::string address(const std::string& expired_url, const Stop& stop) {
    const Semaphore::Permit exclusive = url_lock_.acquire(stop);
    if (url_.empty() || url_ == expired_url) {
      const HttpRequest request{.method = "HEAD",
                                .url = hub_url_,
                                .headers = {{"accept-encoding", "identity"}},
                                .stays_on_origin = true};
      const HttpResponse response = session_.call_with_token(action_, request, stop);
      if (!response.ok()) refuse(response);
      url_ = response.url;
    }
    return url_;
  }

  HubSession& session_;
  const Download& download_;
  ProgressTracker::Entry& progress_;
  std::string action_;
  std::string advice_;
  std::string hub_url_;
  Semaphore url_lock_{1};
  std::string url_;
  std::atomic<bool> takes_ranges_ = true;
  std::unique_ptr<File> data_;
  std::unique_ptr<File> map_;
};

}  // namespace

int64_t missing_bytes(const Download& download) {
  const std::string map = read_map(download);
  int64_t bytes = 0;
  for (int64_t part = 0; part < std::ssize(map); ++part) {
    if (map[part] != arrived) bytes += range_of(part, download.remote.size).size();
  }
  return bytes;
}

void download_file(const Repo& repo, const Download& download, ProgressTracker::Entry& progress,
                   const Stop& stop) {
  constexpr int max_fetches = 3;
  FileSystem& files = local_files();
  files.make_folders(download.partial_stem.parent_path());
  files.make_folders(download.target.parent_path());
  FileDownloader downloader(repo, download, progress);
  for (int fetches = 1; !downloader.fetch(stop); ++fetches) {
    files.remove_all(map_path(download));
    files.remove_all(data_path(download));
    if (fetches == max_fetches) {
      throw SystemError(
          "{} arrived {} times with a digest that differs from the Hub's; check any mirror or proxy",
          download.path_in_repo, fetches);
    }
    downloader.notify("fetching it again, because its digest is wrong");
  }
  files.rename(data_path(download), download.target);
  files.remove_all(map_path(download));
}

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
