#include "data/files/file_name.h"

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

// Empty unless the name is that of data which zrun does not read.
std::string_view advice_for_unsupported(const FileName& name) {
  if (name.compression == ".xz") return "unpack it, or compress it with gzip or zstd";
  if (is_among(name.extension, {".zip", ".tar", ".tgz", ".7z", ".rar"})) {
    return "unpack it, and give the files that it holds";
  }
  if (is_among(name.extension, {".xlsx", ".xls", ".ods"})) return "save the sheet as CSV in UTF-8";
  if (is_among(name.extension, {".orc", ".avro"})) return "convert it to JSON Lines or to Parquet";
  return {};
}

}  // namespace

FileName::FileName(Path path) : stem(std::move(path)) {
  const auto take_extension = [&] {
    std::string last = to_lower_ascii(stem.extension().string());
    stem.replace_extension();
    return last;
  };
  extension = take_extension();
  if (is_among(extension, {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".lz4", ".xz"})) {
    compression = std::exchange(extension, take_extension());
  }
}

std::optional<FileFormat> FileName::format() const {
  if (is_among(extension, {".jsonl", ".json", ".ndjson", ".jsonlines", ".jl"})) return FileFormat::json;
  if (is_among(extension, {".csv", ".tsv"})) return FileFormat::csv;
  if (is_among(extension, {".arrow", ".arrows", ".feather"})) return FileFormat::arrow;
  if (is_among(extension, {".parquet", ".pq"})) return FileFormat::parquet;
  if (extension == ".txt") return FileFormat::text;
  return std::nullopt;
}

bool FileName::is_data() const {
  return format() || !compression.empty() || !advice_for_unsupported(*this).empty();
}

FileFormat declared_format(const DatasetSource& source, const Path& file) {
  if (source.format) return *source.format;
  const FileName name(file);
  if (const std::string_view advice = advice_for_unsupported(name); !advice.empty()) {
    throw InputError("{}: {} files are not supported; {}", file.string(),
                     name.compression == ".xz" ? name.compression : name.extension, advice);
  }
  const bool is_text = source.type == RowType::completion || name.extension == ".md";
  return name.format().value_or(is_text ? FileFormat::text : FileFormat::json);
}

}  // namespace zrun
