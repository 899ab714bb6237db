#include "checkpoint/torch/zip.h"

#include <zlib.h>

#include <cstring>

#include "checkpoint/torch/damage.h"

namespace zrun {
namespace {

constexpr int64_t max_comment_bytes = 0xffff;
constexpr uint64_t encrypted_flag = 1;
constexpr uint64_t descriptor_flag = 8;

// Consecutive little-endian fields.
class Fields {
 public:
  Fields(std::string_view bytes, const Path& path) : rest_(bytes), path_(path) {}

  bool done() const { return rest_.empty(); }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) reject(path_, "is damaged: a zip record is too short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t width) {
    uint64_t value = 0;
    std::memcpy(&value, take(width).data(), width);
    return value;
  }

 private:
  std::string_view rest_;
  const Path& path_;
};

// The fields that the local and the central header share.
struct Header {
  uint64_t flags = 0;
  uint64_t method = 0;
  uint64_t crc = 0;
  uint64_t stored_size = 0;
  uint64_t size = 0;
  uint64_t name_size = 0;
  uint64_t extra_size = 0;
};

Header read_header(Fields& fields) {
  Header header;
  fields.take(2);  // The version needed.
  header.flags = fields.number(2);
  header.method = fields.number(2);
  fields.take(4);  // The time and date.
  header.crc = fields.number(4);
  header.stored_size = fields.number(4);
  header.size = fields.number(4);
  header.name_size = fields.number(2);
  header.extra_size = fields.number(2);
  return header;
}

// The zip64 field holds, in order, just those numbers that did not fit their own place.
void widen_from_zip64(Fields extra, const Path& path, std::initializer_list<uint64_t*> numbers) {
  if (std::ranges::none_of(numbers, [](const uint64_t* number) { return *number == zip::in_zip64; })) return;
  while (extra.number(2) != zip::zip64_field) extra.take(extra.number(2));
  Fields wide(extra.take(extra.number(2)), path);
  for (uint64_t* number : numbers) {
    if (*number == zip::in_zip64) *number = wide.number(8);
  }
}

struct Directory {
  uint64_t entries = 0;
  uint64_t size = 0;
  uint64_t offset = 0;
};

class DirectoryReader {
 public:
  DirectoryReader(const File& file, const Path& path) : file_(file), path_(path), size_(file.size()) {}

  std::vector<ZipEntry> read() const {
    const Directory directory = find_directory();
    require(directory.size <= max_zip_directory_bytes, "its directory is implausibly large");
    const std::string bytes = load(directory.offset, directory.size);
    Fields fields(bytes, path_);
    std::vector<ZipEntry> entries;
    int64_t total_bytes = 0;
    while (!fields.done()) {
      entries.push_back(read_entry(fields));
      total_bytes += entries.back().bytes.end - entries.back().header_offset;
      require(std::cmp_less_equal(total_bytes, directory.offset), "its entries overlap");
    }
    require(entries.size() == directory.entries, "its directory has the wrong length");
    return entries;
  }

 private:
  void require(bool holds, std::string_view problem) const {
    if (!holds) reject(path_, fmt::format("is damaged: {}", problem));
  }

  void require_inside(uint64_t offset, uint64_t count) const {
    require(offset <= size_ && count <= size_ - offset, "a zip record points past its end");
  }

  std::string load(uint64_t offset, uint64_t count) const {
    require_inside(offset, count);
    return file_.read_string(static_cast<int64_t>(offset), static_cast<int64_t>(count));
  }

  uint64_t find_end_record() const {
    const uint64_t count = std::min<uint64_t>(size_, zip::end_bytes + max_comment_bytes);
    const std::string tail = load(size_ - count, count);
    for (int64_t start = std::ssize(tail) - zip::end_bytes; start >= 0; --start) {
      Fields fields(std::string_view(tail).substr(start), path_);
      if (fields.number(4) != zip::end_signature) continue;
      fields.take(16);
      if (start + zip::end_bytes + fields.number(2) == count) return size_ - count + start;
    }
    if (size_ < 4 || load(0, 2) == "PK") {
      reject(path_, "is truncated or damaged: its zip directory is missing");
    }
    reject(path_, "is not a zip archive, as torch.save writes them");
  }

  Directory find_directory() const {
    const uint64_t end_offset = find_end_record();
    const std::string end = load(end_offset, zip::end_bytes);
    Fields fields(end, path_);
    fields.take(4);
    const Directory narrow = read_end_record(fields, 2, 2, 4);
    if (end_offset < zip::locator_bytes) return narrow;

    const std::string locator = load(end_offset - zip::locator_bytes, zip::locator_bytes);
    Fields pointer(locator, path_);
    if (pointer.number(4) != zip::locator_signature) {
      require(narrow.offset + narrow.size == end_offset, "its end record is wrong");
      return narrow;
    }
    require(pointer.number(4) == 0, "its end record is wrong");
    const std::string end64 = load(pointer.number(8), zip::end64_bytes);
    Fields wide_fields(end64, path_);
    require(pointer.number(4) <= 1 && wide_fields.number(4) == zip::end64_signature,
            "its end record is wrong");
    wide_fields.take(12);  // The record's size and two versions.
    const Directory wide = read_end_record(wide_fields, 4, 8, 8);
    require((narrow.entries == wide.entries || narrow.entries == zip::count_in_zip64) &&
                (narrow.size == wide.size || narrow.size == zip::in_zip64) &&
                (narrow.offset == wide.offset || narrow.offset == zip::in_zip64),
            "its two end records disagree");
    return wide;
  }

  Directory read_end_record(Fields& fields, size_t disk_width, size_t count_width, size_t size_width) const {
    const uint64_t disks = fields.number(2 * disk_width);
    const uint64_t entries_on_disk = fields.number(count_width);
    const Directory directory{fields.number(count_width), fields.number(size_width),
                              fields.number(size_width)};
    require(disks == 0 && entries_on_disk == directory.entries, "its end record is wrong");
    return directory;
  }

  ZipEntry read_entry(Fields& fields) const {
    require(fields.number(4) == zip::central_signature, "its directory has a bad entry");
    fields.take(2);  // The writer's version.
    Header header = read_header(fields);
    const uint64_t comment_size = fields.number(2);
    require(fields.number(2) == 0, "its directory names another disk");
    fields.take(6);  // Attributes.
    uint64_t offset = fields.number(4);
    const std::string_view name = fields.take(header.name_size);
    widen_from_zip64({fields.take(header.extra_size), path_}, path_,
                     {&header.size, &header.stored_size, &offset});
    fields.take(comment_size);

    const auto start = static_cast<int64_t>(check_local_header(header, name, offset));
    if (header.method != 0 || (header.flags & encrypted_flag) != 0) {
      reject(path_, "has compressed or encrypted entries, which torch.save does not write");
    }
    require(header.size == header.stored_size, "an entry has two sizes");
    require_inside(start, header.size);
    if ((header.flags & descriptor_flag) != 0) check_descriptor(header, name, start + header.size);
    return {.name = std::string(name),
            .header_offset = static_cast<int64_t>(offset),
            .bytes = {start, start + static_cast<int64_t>(header.size)},
            .crc = static_cast<uint32_t>(header.crc)};
  }

  void require_agreement(bool holds, std::string_view name) const {
    if (!holds) reject(path_, fmt::format("is damaged: the headers of {} disagree", in_quotes(name)));
  }

  // Returns where the contents start, which only the local header knows.
  uint64_t check_local_header(const Header& central, std::string_view name, uint64_t offset) const {
    const std::string bytes = load(offset, zip::local_bytes + name.size());
    Fields fields(bytes, path_);
    require_agreement(fields.number(4) == zip::local_signature, name);
    Header local = read_header(fields);
    require_agreement(local.flags == central.flags && local.method == central.method &&
                          local.name_size == name.size() && fields.take(name.size()) == name,
                      name);
    if ((local.flags & descriptor_flag) == 0) {
      const std::string extra = load(offset + bytes.size(), local.extra_size);
      widen_from_zip64({extra, path_}, path_, {&local.size, &local.stored_size});
      require_agreement(
          local.crc == central.crc && local.size == central.size && local.stored_size == central.stored_size,
          name);
    }
    return offset + bytes.size() + local.extra_size;
  }

  // Its signature is optional, and nothing says for certain whether its sizes take 4 bytes or 8.
  void check_descriptor(const Header& central, std::string_view name, uint64_t offset) const {
    const std::string bytes = load(offset, 24);
    const auto agrees = [&](bool has_signature, size_t width) {
      Fields fields(bytes, path_);
      return (!has_signature || fields.number(4) == zip::descriptor_signature) &&
             fields.number(4) == central.crc && fields.number(width) == central.size &&
             fields.number(width) == central.size;
    };
    require_agreement(agrees(true, 4) || agrees(true, 8) || agrees(false, 4) || agrees(false, 8), name);
  }

  const File& file_;
  const Path& path_;
  uint64_t size_;
};

void require_crc(const Path& path, const ZipEntry& entry, uLong crc) {
  if (crc == entry.crc) return;
  reject(path, fmt::format("is damaged between bytes {} and {}: {} fails its CRC-32",
                           format_count(entry.bytes.begin), format_count(entry.bytes.end),
                           in_quotes(entry.name.substr(entry.name.find('/') + 1))));
}

}  // namespace

std::vector<ZipEntry> read_zip_directory(const File& file, const Path& path) {
  return DirectoryReader(file, path).read();
}

void check_zip_entry(const File& file, const Path& path, const ZipEntry& entry,
                     const std::function<void(int64_t bytes)>& advance) {
  std::vector<Bytef> buffer(std::min(entry.bytes.size(), mebi));
  uLong crc = 0;
  for_each_chunk(entry.bytes, mebi, [&](Range chunk) {
    file.read_at(chunk.begin, std::as_writable_bytes(std::span(buffer).first(chunk.size())));
    crc = crc32_z(crc, buffer.data(), chunk.size());
    advance(chunk.size());
  });
  require_crc(path, entry, crc);
}

std::string read_zip_entry(const File& file, const Path& path, const ZipEntry& entry, int64_t limit_bytes,
                           bool checks_crc) {
  if (entry.bytes.size() > limit_bytes) {
    throw InputError("{} has {} in {}, and the limit is {}; save large values as tensors, or in another file",
                     printable_line(path.string()), format_bytes(entry.bytes.size()), in_quotes(entry.name),
                     format_bytes(limit_bytes));
  }
  std::string bytes = file.read_string(entry.bytes.begin, entry.bytes.size());
  if (checks_crc) {
    require_crc(path, entry, crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
  }
  return bytes;
}

}  // namespace zrun
