#include "hub_upload/up/selection.h"

#include "core/file_names.h"
#include "core/text_file.h"
#include "hub_upload/down/downloads.h"
#include "hub_upload/known_digests.h"

namespace zrun::hub {
namespace {

namespace fs = std::filesystem;

constexpr int64_t max_files = 100'000;
constexpr int64_t max_file_bytes = 500'000'000'000;
constexpr int64_t max_gitignore_bytes = 64 * kibi;
constexpr int64_t max_named_as_ignored = 10;

bool is_forbidden(std::string_view name) { return name == ".git" || name == ".cache"; }

// Drops "." parts and repeated slashes, and ends each part with a slash.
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

// Other programs have files named manifest.pb too.
bool is_checkpoint(const std::vector<std::string>& names) {
  return std::ranges::count(names, manifest_name) > 0 &&
         std::ranges::any_of(names, [](const std::string& name) { return name.ends_with(".safetensors"); });
}

bool is_superseded(const Path& folder) {
  return folder.filename().native().starts_with("superseded-") &&
         local_files().exists(folder.parent_path() / model_record_name);
}

// Checks every link in the chain for a credential's name. Folders above the link itself do not count.
bool leads_to_credentials(const Path& link) {
  constexpr int max_hops = 40;
  std::error_code unreadable;
  Path hop = link;
  for (int hops = 0; hops < max_hops && fs::is_symlink(hop, unreadable); ++hops) {
    const Path here = fs::canonical(link.parent_path(), unreadable);
    const Path folder = fs::canonical(hop.parent_path(), unreadable);
    hop = folder / fs::read_symlink(hop, unreadable);
    for (const Path& form : {hop.lexically_normal(), fs::canonical(hop, unreadable)}) {
      if (credential_name_in(form.lexically_relative(here))) return true;
    }
  }
  return false;
}

}  // namespace

Selection::Selection(const UploadRequest& options, std::string_view token, Notify notify)
    : options_(options),
      notify_(std::move(notify)),
      wanted_({options.include, options.exclude}),
      deleted_(options.delete_patterns),
      prefix_(as_prefix(options.path_in_repo)) {
  if (!options.source.empty() || options.texts.empty()) add_source(token);
  for (const auto& [path, text] : options.texts) {
    const KnownDigests& digests = own_digests_.emplace_back(KnownDigests::of(text));
    files_.push_back({path, path, {.size = std::ssize(text)}, &digests, &text});
  }
  if (files_.empty() && !may_delete()) {
    const bool filtered = !options.include.empty() || !options.exclude.empty();
    throw InputError(
        "{} has no file to upload{}", options.source.string(),
        filtered ? " that matches --include and --exclude; their patterns are relative to that folder" : "");
  }
  std::ranges::sort(files_, {}, &SourceFile::path_in_repo);
  attach_given_digests();
  for (const std::string& checkpoint : checkpoints_) attach_checkpoint_digests(checkpoint);
}

void Selection::add_source(std::string_view token) {
  std::error_code unreadable;
  if (fs::is_directory(options_.source, unreadable)) {
    if (const Path rules = options_.source / ".gitignore";
        !options_.needs_every_file && fs::is_regular_file(rules, unreadable)) {
      gitignore_ = GitIgnore(read_text_file(rules, max_gitignore_bytes));
    }
    add_folder(options_.source, "", token);
    if (ignored_entries_ > max_named_as_ignored) {
      notify_(warning("and {} more like those", ignored_entries_ - max_named_as_ignored));
    }
    if (source_is_empty_ && !deleted_.empty()) {
      throw InputError(
          "{} is empty, so --delete would remove all that it matches; check the path and its mount",
          options_.source.string());
    }
  } else {
    local_files().open(options_.source, OpenMode::read);
    if (may_delete()) {
      throw InputError("--delete needs a folder to upload, and {} is a file", options_.source.string());
    }
    const std::string name = options_.source.filename().string();
    const bool into_folder = prefix_.empty() || options_.path_in_repo.ends_with('/');
    std::string path_in_repo = as_prefix(into_folder ? prefix_ + name : prefix_);
    path_in_repo.pop_back();
    if (wanted_.admits(name)) add_file(options_.source, std::move(path_in_repo), token);
  }
}

SourceFile* Selection::find(const std::string& relative) {
  const std::string path_in_repo = prefix_ + relative;
  const auto file = std::ranges::lower_bound(files_, path_in_repo, {}, &SourceFile::path_in_repo);
  return file != files_.end() && file->path_in_repo == path_in_repo ? &*file : nullptr;
}

void Selection::attach_given_digests() {
  for (const auto& [relative, digests] : options_.digests) {
    SourceFile* const file = find(relative);
    if (file == nullptr) throw DamagedFile(options_.source / relative, "is missing");
    file->digests = &digests;
  }
}

// Without its manifest, a checkpoint is uploaded as a plain model, whose small files people may edit.
void Selection::attach_checkpoint_digests(const std::string& relative_prefix) {
  const bool has_manifest = find(relative_prefix + std::string(manifest_name)) != nullptr;
  std::map<std::string, KnownDigests> listed;
  try {
    listed = read_checkpoint_digests(options_.source / relative_prefix);
  } catch (const DamagedFile& damage) {
    if (!has_manifest) return;
    throw SystemError("{}; copy it again, or leave it out with --exclude", damage.what());
  }
  for (auto& [name, digests] : listed) {
    if (!has_manifest && !name.ends_with(".safetensors")) continue;
    const std::string relative = relative_prefix + name;
    if (SourceFile* const file = find(relative)) {
      // Otherwise a file that the Hub has would pass unread, even if it has been edited.
      digests.sha256.clear();
      file->digests = &own_digests_.emplace_back(std::move(digests));
    } else if (has_manifest && wanted_.admits(relative) &&
               !local_files().exists(options_.source / relative)) {
      throw DamagedFile(options_.source / relative, "is missing; copy it again, or name it with --exclude");
    }
  }
}

void Selection::add_folder(const Path& folder, const std::string& relative_prefix, std::string_view token) {
  const std::vector<std::string> names = local_files().list(folder);
  const size_t earlier_files = files_.size();
  for (const std::string& name : names) add_entry(folder / name, relative_prefix + name, token);
  if (!options_.needs_every_file && files_.size() > earlier_files && is_checkpoint(names)) {
    checkpoints_.push_back(relative_prefix);
  }
}

void Selection::add_entry(const Path& path, const std::string& relative, std::string_view token) {
  const std::string name = path.filename();
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  const bool is_folder = fs::is_directory(status);
  const bool is_filtered = is_folder ? wanted_.excludes_all_in(relative) : !wanted_.admits(relative);
  if ((is_filtered || !is_folder) && !is_forbidden(name) && !name.starts_with(".zrun-")) {
    source_is_empty_ = false;
  }
  if (is_filtered || is_folder_note(name) || name == ".git") return;

  if (is_forbidden(name)) {
    leave_out(relative, "the Hub allows no such name");
  } else if (name.starts_with(".zrun-")) {
    leave_out(relative, "zrun has not finished writing it");
  } else if (is_folder && is_superseded(path)) {
    leave_out(relative, "it holds what an earlier run left; to send it, name it as the source");
  } else if (gitignore_.ignores(relative, is_folder)) {
    note_ignored(path, relative, is_folder);
  } else if (is_folder && fs::is_symlink(path, unreadable)) {
    leave_out(relative, "links to folders are not followed");
  } else if (is_folder) {
    add_folder(path, relative + "/", token);
  } else if (fs::is_other(status)) {
    leave_out(relative, "it is a pipe, a socket or a device");
  } else {
    add_unless_secret(path, relative, token);
  }
}

void Selection::leave_out(const std::string& relative, std::string_view reason) {
  left_out_.insert(prefix_ + relative);
  notify_(warning("leaving out {}: {}", printable_line((options_.source / relative).string()), reason));
}

void Selection::note_ignored(const Path& path, const std::string& relative, bool is_folder) {
  left_out_.insert(prefix_ + relative);
  std::error_code dangling;
  if (!is_folder) {
    const int64_t size = fs::is_regular_file(path, dangling) ? stamp_of(path).size : 0;
    ignored_.push_back({prefix_ + relative, size, FileAction::ignored});
  }
  if (++ignored_entries_ > max_named_as_ignored) return;
  notify_(warning("NOT uploading {}, because the folder's .gitignore excludes it", printable_line(relative)));
}

// A pattern must contain the credential's name. "*" and "*.json" do not count.
bool Selection::is_named(const std::string& relative, const std::string& name) const {
  return std::ranges::any_of(options_.include, [&](const std::string& pattern) {
    return (pattern == literal_pattern(relative) || pattern.find(name) != std::string::npos) &&
           Patterns({pattern}).match(relative);
  });
}

void Selection::add_unless_secret(const Path& path, const std::string& relative, std::string_view token) {
  constexpr std::string_view advice = "; to send it, name it with --include";
  std::optional<std::string> name = credential_name_in(relative);
  if (!name && leads_to_credentials(path)) name = path.filename();
  if (name && !is_named(relative, *name)) {
    return leave_out(relative, fmt::format("it may hold credentials{}", advice));
  }
  if (add_file(path, prefix_ + relative, token).has_private_key && !name &&
      !is_named(relative, path.filename())) {
    files_.pop_back();
    leave_out(relative, fmt::format("it holds a private key{}", advice));
  }
}

Secrets Selection::add_file(const Path& path, std::string path_in_repo, std::string_view token) {
  if (find_invalid_utf8(path_in_repo)) {
    throw InputError(
        "the name {} is not UTF-8, which the Hub needs; rename it, or leave it out with --exclude",
        in_quotes(path_in_repo));
  }
  if (std::ssize(files_) == max_files) {
    throw InputError("{} has more than {}, the most for one upload; use --include, or put them in archives",
                     options_.source.string(), format_count(max_files, "file"));
  }
  std::unique_ptr<File> opened;
  try {
    opened = local_files().open(path, OpenMode::read);
  } catch (const InputError& error) {
    std::error_code unreadable;
    const bool dangles = fs::is_symlink(path, unreadable) && !fs::exists(path, unreadable);
    throw InputError("{}; fix it, or leave it out with --exclude",
                     dangles ? path.string() + " is a broken symbolic link" : error.what());
  }
  files_.push_back({path, std::move(path_in_repo), stamp_of(path)});
  if (files_.back().stamp.size > max_file_bytes) {
    throw InputError("{} has {}, and the Hub takes at most 500 GB in a file; split it", path.string(),
                     format_bytes(files_.back().stamp.size));
  }
  const Secrets secrets = find_secrets(*opened, token);
  if (secrets.has_hub_token) {
    throw InputError(
        "{} holds a Hub token, so nothing was sent; remove the token, or leave the file out with --exclude",
        printable_line(path.string()));
  }
  return secrets;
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

// Whether the path, or a folder above it, was left out.
bool Selection::is_left_out(const std::string& path_in_repo) const {
  for (size_t end = path_in_repo.find('/'); end != std::string::npos; end = path_in_repo.find('/', end + 1)) {
    if (left_out_.contains(path_in_repo.substr(0, end))) return true;
  }
  return left_out_.contains(path_in_repo);
}

// Without its .gitattributes, a repository would lose track of its large files.
bool Selection::deletes(const std::string& remote_path) const {
  if (std::ranges::binary_search(files_, remote_path, {}, &SourceFile::path_in_repo)) return false;
  if (options_.removed.contains(remote_path)) return true;
  if (!remote_path.starts_with(prefix_) || remote_path == attributes_name || is_left_out(remote_path)) {
    return false;
  }
  const std::string relative = remote_path.substr(prefix_.size());
  if (!deleted_.match(relative)) return false;
  // A file that exists locally was only filtered out, so it is not deleted.
  std::error_code unreadable;
  const fs::file_type local = fs::symlink_status(options_.source / relative, unreadable).type();
  return local == fs::file_type::not_found || local == fs::file_type::directory;
}

void Selection::require_expected(const Listing& parent) const {
  for (const auto& [path, id] : options_.expected_ids) {
    const auto found = parent.find(path);
    if (id == (found == parent.end() ? "" : content_id(found->second))) continue;
    throw Error(ExitStatus::try_again,
                fmt::format("{} changed in {} during the upload", path, options_.repo_name));
  }
}

}  // namespace zrun::hub
