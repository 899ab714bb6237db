#include "core/text_file.h"

#include "core/error.h"
#include "core/text.h"

namespace zrun {
namespace {

constexpr int64_t block_bytes = 256 * kibi;
constexpr std::string_view utf8_mark = "\xef\xbb\xbf";

class StoredBytes final : public ByteStream {
 public:
  explicit StoredBytes(const Path& path)
      : file_(local_files().open(path, OpenMode::read)), size_(file_->size()) {}
  int64_t size() const override { return size_; }
  int64_t bytes_read() const override { return offset_; }

  std::string read(int64_t bytes) override {
    std::string block = file_->read_string(offset_, std::min(bytes, size_ - offset_));
    offset_ += std::ssize(block);
    return block;
  }

 private:
  std::unique_ptr<File> file_;
  int64_t size_;
  int64_t offset_ = 0;
};

}  // namespace

std::unique_ptr<ByteStream> open_byte_stream(const Path& path) { return std::make_unique<StoredBytes>(path); }

TextFile::TextFile(Path path, std::unique_ptr<ByteStream> bytes, LineEnds line_ends)
    : path_(std::move(path)), bytes_(std::move(bytes)), line_ends_(line_ends) {}

bool TextFile::append_block(std::string& text) {
  std::string raw = std::exchange(held_back_, {});
  raw += bytes_->read(block_bytes - std::ssize(raw));
  if (raw.empty()) return false;
  if (std::ssize(raw) == block_bytes) {
    // No character is longer than 4 bytes.
    held_back_ = raw.substr(std::max(character_start(raw, raw.size() - 1), raw.size() - 4));
    raw.resize(raw.size() - held_back_.size());
  }
  std::string_view rest = raw;
  if (std::exchange(at_start_, false)) {
    if (rest.starts_with("\xff\xfe") || rest.starts_with("\xfe\xff")) {
      throw InputError("{} is UTF-16 or UTF-32 text; save it as UTF-8", path_.string());
    }
    if (rest.starts_with(utf8_mark)) rest.remove_prefix(utf8_mark.size());
  }

  const size_t block_start = text.size();
  for (const char letter : rest) {
    if (letter != '\n' || !after_carriage_return_) text += letter == '\r' ? '\n' : letter;
    after_carriage_return_ = letter == '\r';
  }
  const std::string_view block = std::string_view(text).substr(block_start);
  check_encoding(block);
  lines_in_blocks_ += std::ranges::count(block, '\n');
  if (line_ends_ == LineEnds::as_written) text.replace(block_start, block.size(), rest);
  return true;
}

void TextFile::check_encoding(std::string_view block) const {
  const size_t offset = std::min(find_invalid_utf8(block).value_or(block.size()), block.find('\0'));
  if (offset == block.size()) return;
  throw InputError("{}:{}: byte 0x{:02x} is not UTF-8 text; {}", path_.string(),
                   lines_in_blocks_ + std::ranges::count(block.substr(0, offset), '\n') + 1,
                   static_cast<unsigned char>(block[offset]),
                   block[offset] == '\0'
                       ? "if the file is UTF-16, save it as UTF-8, else remove its NUL bytes"
                       : "the file is damaged or has another encoding, such as "
                         "Windows-1252; save it as UTF-8");
}

std::optional<std::string_view> TextFile::next_line(int64_t limit_bytes) {
  size_t end = unread_lines_.find('\n', next_line_start_);
  while (end == std::string::npos) {
    unread_lines_.erase(0, next_line_start_);
    next_line_start_ = 0;
    const size_t searched = unread_lines_.size();
    if (std::cmp_greater(searched, limit_bytes) || !append_block(unread_lines_)) {
      if (unread_lines_.empty()) return std::nullopt;
      unread_lines_ += '\n';
    }
    end = unread_lines_.find('\n', searched);
  }
  ++line_number_;
  std::string_view line = std::string_view(unread_lines_).substr(next_line_start_, end - next_line_start_);
  next_line_start_ = end + 1;
  if (std::ssize(line) > limit_bytes) {
    throw InputError("{}:{}: the line is longer than the limit of {}; split it into several rows",
                     path_.string(), line_number_, format_bytes(limit_bytes));
  }
  // Files joined with cat keep their byte order marks.
  if (line.starts_with(utf8_mark)) line.remove_prefix(utf8_mark.size());
  return line;
}

std::string read_text_file(const Path& path, int64_t limit_bytes) {
  TextFile file(path);
  require_size_within(path, file.size(), limit_bytes);
  std::string text;
  while (file.append_block(text)) {
  }
  return text;
}

}  // namespace zrun
