#include "hub_upload/known_digests.h"

#include "core/hash.h"
#include "core/text.h"
#include "proto/checkpoint.pb.h"

namespace zrun::hub {
namespace {

KnownDigests digests_of(const proto::FileRecord& file, const Path& manifest_path) {
  std::map<int64_t, const proto::Extent*> by_offset;
  for (const proto::Extent& extent : file.extents()) {
    if (extent.size() > 0) by_offset[extent.offset()] = &extent;
  }
  KnownDigests digests{.sha256 = file.sha256()};
  for (const auto& [offset, extent] : by_offset) {
    if (offset != digests.size() || extent->size() > file.size() - offset) break;
    digests.pieces.push_back({offset + extent->size(), extent->sha256()});
  }
  if (digests.size() != file.size()) {
    throw DamagedFile(manifest_path, "does not cover all of " + in_quotes(file.name()));
  }
  if (digests.pieces.size() == 1) digests.sha256 = digests.pieces.front().sha256;
  return digests;
}

}  // namespace

KnownDigests KnownDigests::of(std::string_view content) {
  const std::string digest = zrun::sha256(content);
  return {.pieces = {{std::ssize(content), digest}}, .sha256 = digest};
}

std::string KnownDigests::fingerprint() const {
  Sha256 hash;
  for (const Piece& piece : pieces) hash.update(bytes_of(piece.sha256));
  return to_hex(hash.finish());
}

// Every checkpoint version lists its files in the same way, so the version is not checked.
std::map<std::string, KnownDigests> read_checkpoint_digests(const Path& checkpoint) {
  const Path path = checkpoint / manifest_name;
  if (!local_files().exists(path)) throw DamagedFile(path, "is missing");
  const std::string bytes = read_file(local_files(), path, gibi);
  proto::ManifestEnvelope envelope;
  proto::Manifest manifest;
  if (!envelope.ParseFromString(bytes) || envelope.format_version() == 0 ||
      sha256(envelope.manifest()) != envelope.manifest_sha256() ||
      !manifest.ParseFromString(envelope.manifest())) {
    throw DamagedFile(path, "is damaged");
  }
  std::map<std::string, KnownDigests> digests;
  digests[std::string(manifest_name)] = KnownDigests::of(bytes);
  for (const proto::FileRecord& file : manifest.files()) digests[file.name()] = digests_of(file, path);
  return digests;
}

}  // namespace zrun::hub
