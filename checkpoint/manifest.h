#pragma once

#include <string>
#include <string_view>

#include "core/file_names.h"
#include "core/file_system.h"
#include "core/tensor.h"
#include "proto/checkpoint.pb.h"

namespace zrun {

using StateField = proto::TensorPart::Field;

// Every checkpoint is written in this version. Each earlier one is a subset of it, so one reader reads all.
constexpr uint32_t checkpoint_format_version = 4;

// A reader verifies whole extents, so their size bounds its memory and the extra bytes that it reads.
constexpr int64_t extent_elements = 1 * mebi;

// The prefix of a field's tensors in a shard.
std::string_view field_name(StateField field);

// Returns nullopt for a type that this release does not know.
std::optional<DType> type_of(const proto::TensorPart& part);
proto::TensorPart::Type part_type(DType type);

TensorInfo info_of(const proto::TensorRecord& tensor);

// Returns an empty string if the run did not record the setting.
std::string_view setting_of(const proto::Manifest& manifest, std::string_view name);

// Adds one rank's record of the bytes that it wrote.
void merge_file_records(proto::Manifest& manifest, const proto::Manifest& record);

// Whether the extents cover every byte of the file exactly once.
bool is_covered(const proto::FileRecord& file);

std::string encode_manifest(const proto::Manifest& manifest);
proto::Manifest decode_manifest(std::string bytes, const Path& path);
proto::Manifest read_manifest(FileSystem& files, const Path& folder);

}  // namespace zrun
