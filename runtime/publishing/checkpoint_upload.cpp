#include "runtime/publishing/checkpoint_upload.h"

#include "checkpoint/manifest.h"
#include "checkpoint/model_files.h"
#include "runtime/publishing/latest_pointer.h"
#include "runtime/publishing/model_upload.h"

namespace zrun {
namespace {

hub::KnownDigests digests_of(const proto::FileRecord& file, const Path& manifest_path) {
  std::map<int64_t, const proto::Extent*> by_offset;
  for (const proto::Extent& extent : file.extents()) {
    if (extent.size() > 0) by_offset[extent.offset()] = &extent;
  }
  hub::KnownDigests digests{.sha256 = file.sha256()};
  for (const auto& [offset, extent] : by_offset) {
    if (offset != digests.size() || extent->size() > file.size() - offset) break;
    digests.pieces.push_back({offset + extent->size(), extent->sha256()});
  }
  if (digests.size() != file.size()) {
    throw hub::DamagedFile(manifest_path, "does not cover all of " + in_quotes(file.name()));
  }
  if (digests.pieces.size() == 1) digests.sha256 = digests.pieces.front().sha256;
  return digests;
}

std::map<std::string, hub::KnownDigests> read_digests(const Path& checkpoint) {
  const Path path = checkpoint / manifest_name;
  if (!local_files().exists(path)) throw hub::DamagedFile(path, "is missing");
  const std::string bytes = read_file(local_files(), path, gibi);
  proto::Manifest manifest;
  try {
    manifest = decode_manifest(bytes, path);
  } catch (const InputError&) {
    throw hub::DamagedFile(path, "is damaged");
  }
  std::map<std::string, hub::KnownDigests> digests;
  digests[std::string(manifest_name)] = hub::KnownDigests::of(bytes);
  for (const proto::FileRecord& file : manifest.files()) digests[file.name()] = digests_of(file, path);
  return digests;
}

}  // namespace

std::string upload_checkpoint(const hub::HubSettings& settings, hub::UploadRequest options,
                              const Path& checkpoint, const hub::Observer& observer) {
  const std::string folder = checkpoint.filename();
  options.source = checkpoint;
  options.path_in_repo = folder;
  options.commit_message = "Upload " + folder;
  options.digests = read_digests(checkpoint);
  for (const auto& [name, digests] : options.digests) {
    options.include.push_back(hub::literal_pattern(name));
  }
  // An earlier run may have left a checkpoint of this step, from more ranks or of another model.
  options.delete_patterns = weight_file_patterns();
  options.delete_patterns.emplace_back("*_optim_states.safetensors");
  options.delete_patterns.insert(options.delete_patterns.end(), companion_names.begin(),
                                 companion_names.end());

  hub::prepare_repository(settings, options, observer);
  const hub::Snapshot before = hub::take_snapshot(settings, options.repo(), options.revision, "", observer);
  options.texts[std::string(latest_pointer_name)] = write_latest_pointer(folder, before.files);
  hub::upload(settings, options, observer);
  return fmt::format("hf://{}/{}", options.repo_name, folder);
}

}  // namespace zrun
