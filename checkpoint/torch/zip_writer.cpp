#include "checkpoint/torch/zip.h"

#include <zlib.h>

#include "core/error.h"

namespace zrun {
namespace {

constexpr int64_t alignment_bytes = 64;
constexpr uint64_t zip64_version = 45;
constexpr uint64_t utf8_flag = 0x800;
constexpr uint64_t first_date = 0x21;  // 1 January 1980, so that equal states give equal files.
constexpr uint64_t filler_field = 0x4246;
constexpr int64_t local_fields_bytes = 20 + 4;  // The zip64 field, and the filler's own header.

struct Field {
  Field(size_t width_bytes, std::integral auto number)
      : width(width_bytes), value(static_cast<uint64_t>(number)) {}

  size_t width;
  uint64_t value;
};

std::string record(std::initializer_list<Field> fields) {
  std::string bytes;
  for (const Field& field : fields) bytes.append(reinterpret_cast<const char*>(&field.value), field.width);
  return bytes;
}

// The fields that the local and the central header share.
std::string header(const ZipEntry& entry, int64_t extra_bytes) {
  return record({{2, zip64_version}, {2, utf8_flag}, {2, 0}, {2, 0}, {2, first_date}}) +
         record({{4, entry.crc}, {4, zip::in_zip64}, {4, zip::in_zip64}}) +
         record({{2, entry.name.size()}, {2, extra_bytes}});
}

}  // namespace

void ZipWriter::begin(std::string name) {
  expect(name.size() <= 0xffff, "a name that fits a zip header");
  end_entry();
  const int64_t start =
      round_up(size_ + zip::local_bytes + std::ssize(name) + local_fields_bytes, alignment_bytes);
  entry_ = ZipEntry{.name = std::move(name), .header_offset = size_, .bytes = {start, start}};
}

void ZipWriter::append(std::span<const std::byte> bytes) {
  if (!entry_) return expect(false, "an entry to append to");
  if (bytes.empty()) return;  // Given a null pointer, zlib would restart the CRC.
  file_.write_at(entry_->bytes.end, bytes);
  entry_->bytes.end += std::ssize(bytes);
  entry_->crc = crc32_z(entry_->crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

void ZipWriter::end_entry() {
  if (!entry_) return;
  const ZipEntry& entry = *entry_;
  const std::string sizes = record({{8, entry.bytes.size()}, {8, entry.bytes.size()}});
  const int64_t extra_bytes = entry.bytes.begin - size_ - zip::local_bytes - std::ssize(entry.name);
  const int64_t filler_bytes = extra_bytes - local_fields_bytes;
  file_.write_at(size_,
                 bytes_of(record({{4, zip::local_signature}}) + header(entry, extra_bytes) + entry.name +
                          record({{2, zip::zip64_field}, {2, 16}}) + sizes +
                          record({{2, filler_field}, {2, filler_bytes}}) + std::string(filler_bytes, '\0')));

  const std::string extra = record({{2, zip::zip64_field}, {2, 24}}) + sizes + record({{8, size_}});
  const std::string no_comment_disk_or_attributes(10, '\0');
  directory_ += record({{4, zip::central_signature}, {2, zip64_version}}) + header(entry, std::ssize(extra)) +
                no_comment_disk_or_attributes + record({{4, zip::in_zip64}}) + entry.name + extra;
  size_ = entry.bytes.end;
  ++entries_;
  entry_.reset();
}

void ZipWriter::finish() {
  end_entry();
  const int64_t directory_bytes = std::ssize(directory_);
  const int64_t narrow_entries = std::min<int64_t>(entries_, zip::count_in_zip64);
  const auto narrow = [](int64_t number) { return std::min<int64_t>(number, zip::in_zip64); };
  const std::string end64 =
      record(
          {{4, zip::end64_signature}, {8, zip::end64_bytes - 12}, {2, zip64_version}, {2, zip64_version}}) +
      record({{8, 0}, {8, entries_}, {8, entries_}, {8, directory_bytes}, {8, size_}});
  const std::string locator =
      record({{4, zip::locator_signature}, {4, 0}, {8, size_ + directory_bytes}, {4, 1}});
  const std::string end =
      record({{4, zip::end_signature}, {4, 0}, {2, narrow_entries}, {2, narrow_entries}}) +
      record({{4, narrow(directory_bytes)}, {4, narrow(size_)}, {2, 0}});
  file_.write_at(size_, bytes_of(directory_ + end64 + locator + end));
}

}  // namespace zrun
