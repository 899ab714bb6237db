#include "checkpoint/manifest.h"

#include <array>
#include <set>

#include "core/error.h"
#include "core/hash.h"

namespace zrun {
namespace {

constexpr std::array<std::pair<DType, proto::TensorPart::Type>, 3> part_types{
    {{DType::f32, proto::TensorPart::FP32},
     {DType::bf16, proto::TensorPart::BF16},
     {DType::int8, proto::TensorPart::INT8}}};

// Far beyond any model, and small enough that sums of sizes cannot overflow.
constexpr double max_total = 0x1p53;

bool is_file_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

// Bounds the counters, because a resume adds to them and an export multiplies the step by the batch size.
bool has_plausible_counts(const proto::Manifest& manifest) {
  const proto::Progress& progress = manifest.progress();
  const int64_t batch_size = manifest.run().global_batch_size();
  const std::array counts{progress.step(),           progress.updates(),
                          progress.tokens_total(),   progress.tokens_trainable(),
                          progress.unlogged_steps(), batch_size};
  const auto is_count = [](int64_t count) { return count >= 0 && static_cast<double>(count) <= max_total; };
  return std::ranges::all_of(counts, is_count) &&
         static_cast<double>(progress.step()) * static_cast<double>(batch_size) <= max_total;
}

// A hash shows that the manifest is as it was written, not that zrun wrote it.
bool is_plausible(const proto::Manifest& manifest) {
  std::set<std::string_view> names;
  double total = 0;
  for (const proto::TensorRecord& tensor : manifest.tensors()) {
    double elements = 1;
    for (const int64_t size : tensor.shape()) {
      if (size < 0) return false;
      elements *= static_cast<double>(std::max<int64_t>(size, 1));
    }
    total += elements;
    if (tensor.missed_updates() < 0 || tensor.missed_updates() > manifest.progress().updates()) return false;
    if (!names.insert(tensor.name()).second) return false;
  }
  std::set<std::string_view> file_names;
  for (const proto::FileRecord& file : manifest.files()) {
    total += static_cast<double>(file.size());
    if (!is_file_name(file.name()) || !file_names.insert(file.name()).second || !is_covered(file)) {
      return false;
    }
  }
  return total <= max_total && has_plausible_counts(manifest);
}

}  // namespace

std::string_view field_name(StateField field) {
  switch (field) {
    case proto::TensorPart::MASTER: return "master";
    case proto::TensorPart::EXP_AVG: return "exp_avg";
    case proto::TensorPart::EXP_AVG_SQ: return "exp_avg_sq";
    default: return "weights";
  }
}

std::optional<DType> type_of(const proto::TensorPart& part) {
  for (const auto& [type, stored] : part_types) {
    if (stored == part.type()) return type;
  }
  return std::nullopt;
}

proto::TensorPart::Type part_type(DType type) {
  return std::ranges::find(part_types, type, [](const auto& entry) { return entry.first; })->second;
}

TensorInfo info_of(const proto::TensorRecord& tensor) {
  return {tensor.name(), {tensor.shape().begin(), tensor.shape().end()}};
}

std::string_view setting_of(const proto::Manifest& manifest, std::string_view name) {
  const auto& settings = manifest.run().settings();
  const auto found = std::ranges::find(settings, name, &proto::Setting::name);
  return found == settings.end() ? std::string_view() : found->value();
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

// Only extents are verified, so a gap between them would pass unread.
bool is_covered(const proto::FileRecord& file) {
  std::vector<std::pair<int64_t, int64_t>> extents;
  extents.reserve(file.extents_size());
  for (const proto::Extent& extent : file.extents()) extents.emplace_back(extent.offset(), extent.size());
  std::ranges::sort(extents);
  int64_t end = 0;
  for (const auto& [offset, size] : extents) {
    if (offset != end || size < 0 || size > file.size() - end) return false;
    end += size;
  }
  return end == file.size();
}

std::string encode_manifest(const proto::Manifest& manifest) {
  proto::ManifestEnvelope envelope;
  envelope.set_format_version(checkpoint_format_version);
  envelope.set_manifest(manifest.SerializeAsString());
  envelope.set_manifest_sha256(sha256(envelope.manifest()));
  return envelope.SerializeAsString();
}

proto::Manifest decode_manifest(std::string bytes, const Path& path) {
  proto::ManifestEnvelope envelope;
  const bool parsed = envelope.ParseFromString(bytes);
  std::string().swap(bytes);  // Frees them: the manifest of a large model has 100 MB.
  if (parsed && envelope.format_version() > checkpoint_format_version) {
    // No hash covers the version, so a flipped bit there looks like a later release.
    throw InputError(
        "{} has format version {}, and this zrun reads up to {}; upgrade zrun, or if no later zrun wrote it, "
        "it is damaged: copy it again",
        path.string(), envelope.format_version(), checkpoint_format_version);
  }
  proto::Manifest manifest;
  if (!parsed || sha256(envelope.manifest()) != envelope.manifest_sha256() ||
      !manifest.ParseFromString(envelope.manifest()) || envelope.format_version() == 0) {
    throw InputError("{} is damaged; copy it again, or resume from another checkpoint", path.string());
  }
  if (!is_plausible(manifest)) {
    throw InputError(
        "{} lists an impossible tensor, file or count; copy it again, or resume from another checkpoint",
        path.string());
  }
  return manifest;
}

proto::Manifest read_manifest(FileSystem& files, const Path& folder) {
  constexpr int64_t max_manifest_bytes = 1 * gibi;
  return decode_manifest(read_file(files, folder / manifest_name, max_manifest_bytes),
                         folder / manifest_name);
}

}  // namespace zrun
