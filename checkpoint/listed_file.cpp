#include "checkpoint/listed_file.h"

#include "core/hash.h"
#include "core/text.h"

namespace zrun {

ListedFile::ListedFile(FileSystem& files, const Path& folder, const proto::FileRecord& record) {
  const Path path = folder / record.name();
  if (!files.exists(path)) {
    fault_ = "is missing";
    return;
  }
  file_ = files.open(path, OpenMode::read);
  if (const int64_t size = file_->size(); size != record.size()) {
    fault_ = fmt::format("is {}: it has {} bytes, not {}", size < record.size() ? "truncated" : "too long",
                         format_count(size), format_count(record.size()));
  }
}

ListedFile::Fault ListedFile::read(const proto::Extent& extent, std::vector<std::byte>& bytes) const {
  if (fault_) return fault_;
  bytes.resize(extent.size());
  file_->read_at(extent.offset(), bytes);
  if (sha256(bytes) == extent.sha256()) return std::nullopt;
  return fmt::format("is damaged between bytes {} and {}", format_count(extent.offset()),
                     format_count(extent.offset() + extent.size()));
}

}  // namespace zrun
