#pragma once

#include <string>
#include <string_view>

#include "core/file_system.h"
#include "core/tensor.h"
#include "proto/checkpoint.pb.h"

namespace zrun {

using StateField = proto::TensorPart::Field;

constexpr std::string_view manifest_name = "manifest.pb";
constexpr uint32_t checkpoint_format_version = 3;

// A checkpoint has the oldest version that can hold it, so that earlier releases read all that they can.
constexpr uint32_t format_version_for(DType state_type) { return state_type == DType::int8 ? 2 : 1; }

// A reader checks whole extents, so their size bounds both its memory and what it reads beyond its need.
constexpr int64_t extent_elements = 1 * mebi;

// The prefix of a field's tensors in a shard.
std::string_view field_name(StateField field);

// Nothing for a type that this release does not know.
std::optional<DType> type_of(const proto::TensorPart& part);
proto::TensorPart::Type part_type(DType type);

TensorInfo info_of(const proto::TensorRecord& tensor);

// Empty if the run did not record it.
std::string_view setting_of(const proto::Manifest& manifest, std::string_view name);

// Adds one rank's record of the bytes that it wrote.
void merge_file_records(proto::Manifest& manifest, const proto::Manifest& record);

// Whether the file's extents leave no byte out.
bool is_covered(const proto::FileRecord& file);

std::string encode_manifest(const proto::Manifest& manifest);
proto::Manifest decode_manifest(std::string bytes, const Path& path);
proto::Manifest read_manifest(FileSystem& files, const Path& folder);

}  // namespace zrun
