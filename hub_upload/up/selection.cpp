#include "hub_upload/up/selection.h"

#include "core/folder_notes.h"

namespace zrun::hub {
namespace {

namespace fs = std::filesystem;

constexpr int64_t most_files = 100'000;
constexpr int64_t max_file_bytes = 500'000'000'000;

bool is_forbidden(std::string_view name) { return name == ".git" || name == ".cache"; }

// Without "." parts and spare slashes, and then with one after each part.
std::string as_prefix(const std::string& path_in_repo) {
  std::string prefix;
  for (const std::string_view part : path_parts(path_in_repo)) {
    if (part == ".." || is_forbidden(part)) {
      throw InputError("the Hub allows no {} in a path, as in {}", in_quotes(part), in_quotes(path_in_repo));
    }
    if (!part.empty() && part != ".") prefix += fmt::format("{}/", part);
  }
  return prefix;
}

}  // namespace

Selection::Selection(const UploadRequest& options, const Notify& notify)
    : options_(options),
      wanted_({options.include, options.exclude}),
      deleted_(options.delete_patterns),
      prefix_(as_prefix(options.path_in_repo)) {
  if (!options.source.empty() || options.texts.empty()) add_source(notify);
  for (const auto& [path, text] : options.texts) {
    const KnownDigests& digests = text_digests_.emplace_back(KnownDigests::of(text));
    files_.push_back({path, path, {.size = std::ssize(text)}, &digests, &text});
  }
  if (files_.empty() && !may_delete()) {
    const bool filtered = !options.include.empty() || !options.exclude.empty();
    throw InputError(
        "{} has no file to upload{}", options.source.string(),
        filtered ? " that --include and --exclude let through; their patterns start below it" : "");
  }
  std::ranges::sort(files_, {}, &SourceFile::path_in_repo);
  attach_digests();
}

void Selection::add_source(const Notify& notify) {
  std::error_code unreadable;
  if (fs::is_directory(options_.source, unreadable)) {
    add_folder(options_.source, "", notify);
  } else {
    local_files().open(options_.source, OpenMode::read);
    if (may_delete()) {
      throw InputError("--delete needs a folder to upload, and {} is a file", options_.source.string());
    }
    const std::string name = options_.source.filename().string();
    const bool into_folder = prefix_.empty() || options_.path_in_repo.ends_with('/');
    std::string path_in_repo = as_prefix(into_folder ? prefix_ + name : prefix_);
    path_in_repo.pop_back();
    if (wanted_.admits(name)) add_file(options_.source, std::move(path_in_repo));
  }
}

void Selection::attach_digests() {
  for (const auto& [relative, digests] : options_.digests) {
    const std::string path_in_repo = prefix_ + relative;
    const auto file = std::ranges::lower_bound(files_, path_in_repo, {}, &SourceFile::path_in_repo);
    if (file == files_.end() || file->path_in_repo != path_in_repo) {
      throw DamagedFile(options_.source / relative, "is missing");
    }
    file->digests = &digests;
  }
}

void Selection::add_folder(const Path& folder, const std::string& relative_prefix, const Notify& notify) {
  for (const std::string& name : local_files().list(folder)) {
    const Path path = folder / name;
    const std::string relative = relative_prefix + name;
    const auto leave_out = [&](std::string_view reason) {
      left_out_.insert(prefix_ + relative);
      notify(fmt::format("warning: leaving out {}: {}", printable_line(path.string()), reason));
    };
    std::error_code unreadable;
    const fs::file_status status = fs::status(path, unreadable);
    if (fs::is_directory(status) ? wanted_.excludes_all_in(relative) : !wanted_.admits(relative)) continue;

    if (is_folder_note(name)) continue;
    if (is_forbidden(name)) {
      if (name != ".git") leave_out("the Hub allows no such name");
    } else if (name.starts_with(".zrun-")) {
      leave_out("zrun has not finished writing it");
    } else if (fs::is_directory(status) && fs::is_symlink(path, unreadable)) {
      leave_out("links to folders are not followed");
    } else if (fs::is_directory(status)) {
      add_folder(path, relative + "/", notify);
    } else if (fs::is_other(status)) {
      leave_out("it is a pipe, a socket or a device");
    } else {
      add_file(path, prefix_ + relative);
    }
  }
}

void Selection::add_file(const Path& path, std::string path_in_repo) {
  if (find_invalid_utf8(path_in_repo)) {
    throw InputError(
        "the name {} is not UTF-8, which the Hub needs; rename it, or leave it out with --exclude",
        in_quotes(path_in_repo));
  }
  if (std::ssize(files_) == most_files) {
    throw InputError("{} has more than {}, the most for one upload; use --include, or put them in archives",
                     options_.source.string(), format_count(most_files, "file"));
  }
  try {
    local_files().open(path, OpenMode::read);
  } catch (const InputError& error) {
    std::error_code unreadable;
    const bool dangles = fs::is_symlink(path, unreadable) && !fs::exists(path, unreadable);
    throw InputError("{}; mend it, or leave it out with --exclude",
                     dangles ? path.string() + " is a link that leads nowhere" : error.what());
  }
  files_.push_back({path, std::move(path_in_repo), stamp_of(path)});
  if (files_.back().stamp.size > max_file_bytes) {
    throw InputError("{} has {}, and the Hub takes at most 500 GB in a file; split it", path.string(),
                     format_bytes(files_.back().stamp.size));
  }
}

int64_t Selection::total_bytes() const {
  int64_t bytes = 0;
  for (const SourceFile& file : files_) bytes += file.stamp.size;
  return bytes;
}

std::vector<std::string> Selection::paths_in_repo() const {
  std::vector<std::string> paths;
  paths.reserve(files_.size());
  for (const SourceFile& file : files_) paths.push_back(file.path_in_repo);
  return paths;
}

// Itself, or a folder above it.
bool Selection::is_left_out(const std::string& path_in_repo) const {
  for (size_t end = path_in_repo.find('/'); end != std::string::npos; end = path_in_repo.find('/', end + 1)) {
    if (left_out_.contains(path_in_repo.substr(0, end))) return true;
  }
  return left_out_.contains(path_in_repo);
}

// Without its .gitattributes, a repository would lose track of its large files.
bool Selection::deletes(const std::string& remote_path) const {
  return remote_path.starts_with(prefix_) && remote_path != attributes_name && !is_left_out(remote_path) &&
         deleted_.match(remote_path.substr(prefix_.size())) &&
         !std::ranges::binary_search(files_, remote_path, {}, &SourceFile::path_in_repo);
}

}  // namespace zrun::hub
