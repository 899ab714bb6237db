#include <mutex>
#include <ranges>
#include <set>

#include "checkpoint/listed_file.h"
#include "cli/zckpt/tools.h"
#include "core/parallel.h"

namespace zrun::tools {
namespace {

// Each thread needs its own reader: a buffer, the manifest, and an index of about the manifest's size.
int choose_threads(const proto::Manifest& manifest, int cores) {
  constexpr int64_t budget_bytes = 256 * mebi;
  constexpr int max_threads = 8;
  constexpr int64_t growth_when_parsed = 4;
  const int64_t manifest_bytes = growth_when_parsed * static_cast<int64_t>(manifest.ByteSizeLong());
  const int64_t reader_bytes = (16 * mebi) + (2 * manifest_bytes);
  return static_cast<int>(
      std::clamp<int64_t>(budget_bytes / reader_bytes, 1, std::clamp(cores, 1, max_threads)));
}

std::vector<std::string> verify_in_shares(FileSystem& files, const Path& folder, SavedState& state,
                                          int shares, const Observer& observer) {
  std::mutex mutex;
  std::vector<int64_t> done(shares);
  std::vector<int64_t> totals(shares);
  std::vector<std::vector<Damage>> results(shares);
  parallel_for(shares, shares, [&](size_t share, size_t /*thread*/) {
    const auto progress = [&](int64_t done_bytes, int64_t total_bytes) {
      const std::scoped_lock lock(mutex);
      done[share] = done_bytes;
      totals[share] = total_bytes;
      observer.progress("verifying", std::reduce(done.begin(), done.end()),
                        std::reduce(totals.begin(), totals.end()));
    };
    const Verification how{.share = static_cast<int>(share), .shares = shares, .progress = progress};
    results[share] = share == 0 ? state.verify(how) : open_checkpoint(files, folder)->verify(how);
  });
  std::vector<std::string> errors;
  for (const Damage& damage : std::views::join(results)) errors.push_back(damage.message);
  return errors;
}

ListedFile::Problem first_error(FileSystem& files, const Path& folder, const proto::FileRecord& record,
                                const std::function<void(int64_t bytes)>& advance) {
  const ListedFile file(files, folder, record);
  std::vector<std::byte> bytes;
  for (const proto::Extent& extent : record.extents()) {
    if (ListedFile::Problem error = file.read(extent, bytes)) return error;
    advance(extent.size());
  }
  return file.problem();
}

// A reader refuses to open at the first missing or truncated shard, but a repair needs the full list.
std::vector<std::string> check_listed_files(FileSystem& files, const Path& folder,
                                            const proto::Manifest& manifest, const Observer& observer) {
  int64_t total_bytes = 0;
  for (const proto::FileRecord& record : manifest.files()) total_bytes += record.size();
  int64_t done_bytes = 0;
  const auto advance = [&](int64_t bytes) {
    observer.progress("verifying", done_bytes += bytes, total_bytes);
  };
  std::vector<std::string> errors;
  for (const proto::FileRecord& record : manifest.files()) {
    try {
      if (const ListedFile::Problem error = first_error(files, folder, record, advance)) {
        errors.push_back(fmt::format("{} {}", (folder / record.name()).string(), *error));
      }
    } catch (const InputError& error) {
      errors.emplace_back(error.what());
    }
  }
  return errors;
}

struct Findings {
  std::vector<std::string> errors;
  bool all_checked = true;
};

Findings find_errors(FileSystem& files, const Path& folder, int cores, const Observer& observer) {
  std::unique_ptr<SavedState> state;
  try {
    state = open_checkpoint(files, folder);
  } catch (const InputError& refusal) {
    try {
      std::vector<std::string> errors =
          check_listed_files(files, folder, read_manifest(files, folder), observer);
      if (errors.empty()) errors.emplace_back(refusal.what());
      return {errors};
    } catch (const InputError&) {
      return {.errors = {refusal.what()}, .all_checked = false};
    }
  }
  return {verify_in_shares(files, folder, *state, choose_threads(state->manifest(), cores), observer)};
}

// Finds the file that an error message names, relative to the checkpoint. Checkpoint file names have no
// spaces.
std::string file_in(std::string_view error, const Path& folder) {
  const std::string prefix = (folder / "").string();
  const size_t start = error.find(prefix);
  if (start == std::string_view::npos) return "";
  error.remove_prefix(start + prefix.size());
  return std::string(error.substr(0, error.find_first_of(" :;,")));
}

}  // namespace

Report verify(FileSystem& files, const Path& folder, int cores, const Observer& observer) {
  require_checkpoint(files, folder);
  Report report;
  OrderedJson damaged = OrderedJson::array();
  std::set<std::string> named;
  const auto [errors, all_checked] = find_errors(files, folder, cores, observer);
  for (const std::string& error : errors) {
    const std::string file = file_in(error, folder);
    if (!file.empty() && !named.insert(file).second) continue;  // Two threads may share a file.
    damaged.push_back({{"file", file}, {"message", error}});
    report.text += printable_line(error) + "\n";
  }
  report.passed = damaged.empty();
  std::string verdict = "is intact";
  if (!all_checked) {
    verdict = "cannot be opened, so its other files were not checked; fix that, then verify it again";
  } else if (!report.passed) {
    verdict = fmt::format("has {}; copy the damaged files from the original again, or use another checkpoint",
                          format_count(std::ssize(damaged), "damaged file"));
  }
  report.text += fmt::format("{} {}\n", printable_line(folder.string()), verdict);
  report.json = {{"folder", folder.string()},
                 {"intact", report.passed},
                 {"all_checked", all_checked},
                 {"damaged", damaged}};
  return report;
}

}  // namespace zrun::tools
