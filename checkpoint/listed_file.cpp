#include "checkpoint/listed_file.h"

#include "core/hash.h"
#include "core/text.h"

namespace zrun {

ListedFile::ListedFile(FileSystem& files, const Path& folder, const proto::FileRecord& record) {
  const Path path = folder / record.name();
  if (!files.exists(path)) {
    problem_ = "is missing";
    return;
  }
  file_ = files.open(path, OpenMode::read);
  if (const int64_t size = file_->size(); size != record.size()) {
    problem_ = fmt::format("is {}: it has {} bytes, not {}", size < record.size() ? "truncated" : "too long",
                           format_count(size), format_count(record.size()));
  }
}

ListedFile::Problem ListedFile::read(const proto::Extent& extent, std::vector<std::byte>& bytes) const {
  if (problem_) return problem_;
  bytes.resize(extent.size());
  file_->read_at(extent.offset(), bytes);
  if (sha256(bytes) == extent.sha256()) return std::nullopt;
  return fmt::format("is damaged between bytes {} and {}", format_count(extent.offset()),
                     format_count(extent.offset() + extent.size()));
}

ListedFile::Problem ListedFile::check_edges(const proto::Extent& extent) const {
  if (problem_) return problem_;
  std::string found(extent.edges().size(), '\0');
  const std::span bytes = std::as_writable_bytes(std::span(found));
  const size_t half = bytes.size() / 2;
  file_->read_at(extent.offset(), bytes.first(half));
  file_->read_at(extent.offset() + extent.size() - static_cast<int64_t>(half), bytes.last(half));
  if (found == extent.edges()) return std::nullopt;
  return fmt::format("lacks what was written between bytes {} and {}", format_count(extent.offset()),
                     format_count(extent.offset() + extent.size()));
}

std::string edges_of(std::span<const std::byte> extent) {
  const std::string_view text(reinterpret_cast<const char*>(extent.data()), extent.size());
  const size_t count = std::min<size_t>(text.size(), 64);
  return std::string(text.substr(0, count)).append(text.substr(text.size() - count));
}

}  // namespace zrun
