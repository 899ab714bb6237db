#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/file_system.h"

namespace zrun {

// The contents of a file from start to end. They may be stored compressed.
class ByteStream {
 public:
  virtual ~ByteStream() = default;
  // Returns fewer bytes than requested only at the end of the file.
  virtual std::string read(int64_t bytes) = 0;
  // Both count bytes on disk, before decompression.
  virtual int64_t size() const = 0;
  virtual int64_t bytes_read() const = 0;
};

std::unique_ptr<ByteStream> open_byte_stream(const Path& path);

enum class LineEnds { to_line_feeds, as_written };

// Reads a text file in constant memory. It drops a UTF-8 byte order mark, converts CRLF and CR to LF, and
// rejects other encodings with an error that names the line.
class TextFile {
 public:
  explicit TextFile(const Path& path) : TextFile(path, open_byte_stream(path)) {}
  TextFile(Path path, std::unique_ptr<ByteStream> bytes, LineEnds line_ends = LineEnds::to_line_feeds);

  // Appends the next block, which ends between characters. False at the end of the file.
  bool append_block(std::string& text);

  // The next line without its line feed, valid until the next call. Not to be mixed with append_block.
  std::optional<std::string_view> next_line(int64_t limit_bytes);

  const Path& path() const { return path_; }
  int64_t size() const { return bytes_->size(); }
  int64_t bytes_read() const { return bytes_->bytes_read(); }
  int64_t line_number() const { return line_number_; }  // The last line returned, counted from 1.

 private:
  void check_encoding(std::string_view block) const;

  Path path_;
  std::unique_ptr<ByteStream> bytes_;
  LineEnds line_ends_;
  std::string held_back_;  // The last block's last character, which may be cut.
  bool at_start_ = true;
  int64_t lines_in_blocks_ = 0;
  bool after_carriage_return_ = false;
  std::string unread_lines_;
  size_t next_line_start_ = 0;
  int64_t line_number_ = 0;
};

std::string read_text_file(const Path& path, int64_t limit_bytes);

}  // namespace zrun
