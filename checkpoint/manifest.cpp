#include "checkpoint/manifest.h"

#include "core/error.h"
#include "core/hash.h"

namespace zrun {

std::string_view field_name(StateField field) {
  switch (field) {
    case proto::TensorPart::MASTER: return "master";
    case proto::TensorPart::EXP_AVG: return "exp_avg";
    case proto::TensorPart::EXP_AVG_SQ: return "exp_avg_sq";
    default: return "weights";
  }
}

void merge_file_records(proto::Manifest& manifest, const proto::Manifest& record) {
  for (const proto::FileRecord& file : record.files()) {
    auto& files = *manifest.mutable_files();
    const auto known =
        std::ranges::find_if(files, [&](const auto& other) { return other.name() == file.name(); });
    if (known == files.end()) {
      *files.Add() = file;
    } else {
      known->mutable_extents()->MergeFrom(file.extents());
    }
  }
}

std::string encode_manifest(const proto::Manifest& manifest) {
  proto::ManifestEnvelope envelope;
  envelope.set_format_version(checkpoint_format_version);
  envelope.set_manifest(manifest.SerializeAsString());
  envelope.set_manifest_sha256(sha256(envelope.manifest()));
  return envelope.SerializeAsString();
}

proto::Manifest decode_manifest(const std::string& bytes, const Path& path) {
  proto::ManifestEnvelope envelope;
  const bool parsed = envelope.ParseFromString(bytes);
  if (parsed && envelope.format_version() > checkpoint_format_version) {
    throw InputError("{} has format version {}, and this zrun reads up to {}; upgrade zrun", path.string(),
                     envelope.format_version(), checkpoint_format_version);
  }
  proto::Manifest manifest;
  if (!parsed || envelope.format_version() == 0 ||
      sha256(envelope.manifest()) != envelope.manifest_sha256() ||
      !manifest.ParseFromString(envelope.manifest())) {
    throw InputError("{} is damaged; copy it again, or resume from another checkpoint", path.string());
  }
  return manifest;
}

}  // namespace zrun
