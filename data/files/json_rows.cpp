#include "data/files/row_stream.h"

#include "core/json.h"
#include "core/text.h"
#include "data/files/contents.h"

namespace zrun {
namespace {

constexpr std::string_view json_spaces = " \t\n";

// By default, pandas writes one object with each column's values under the rows' numbers.
void refuse_table_by_columns(std::string_view line, const std::string& origin) {
  const size_t first_value = line.find(':');
  if (first_value == std::string_view::npos || !line.substr(first_value).starts_with(R"(:{"0":)")) return;
  const Json columns = parse_json(line, origin);
  if (!std::ranges::all_of(columns, [](const Json& column) { return column.contains("0"); })) return;
  throw InputError(
      "{} holds a table by columns, not rows; write it with to_json(orient=\"records\", lines=True)", origin);
}

class JsonLines final : public RowStream {
 public:
  explicit JsonLines(TextFile file) : file_(std::move(file)) {}
  double share_read() const override { return share_of(file_); }

  std::optional<RawRow> next() override {
    while (const std::optional<std::string_view> line = file_.next_line(max_text_bytes)) {
      const std::string_view content = trim(*line);
      if (content.empty()) continue;
      std::string origin = fmt::format("{}:{}", file_.path().string(), file_.line_number());
      if (content[0] != '{' || content == "{") {
        throw InputError(
            "{}: expected JSON Lines, with one whole object on each line, or one array of objects; not {}",
            origin, in_quotes(content));
      }
      if (file_.line_number() == 1) refuse_table_by_columns(content, origin);
      return RawRow{std::string(*line), std::move(origin)};
    }
    return std::nullopt;
  }

 private:
  TextFile file_;
};

// Finds where each object ends, and leaves the rest to the parser.
class JsonArray final : public RowStream {
 public:
  explicit JsonArray(TextFile file) : file_(std::move(file)) {}
  double share_read() const override { return share_of(file_); }

  bool is_array() { return peek_past_spaces() == '['; }

  // Only after is_array().
  std::optional<RawRow> next() override {
    if (has_ended_) return std::nullopt;
    if (!peek_past_spaces()) refuse("',' or ']'");
    const char separator = take();
    if (separator == ']' || (rows_ == 0 && peek_past_spaces() == ']' && take() == ']')) {
      if (peek_past_spaces()) refuse("the end of the file after the array");
      has_ended_ = true;
      return std::nullopt;
    }
    if (rows_++ > 0 && separator != ',') refuse("',' or ']'");
    if (peek_past_spaces() == ']') {
      throw InputError("{}:{}: JSON allows no comma after the last row; remove it", file_.path().string(),
                       line_);
    }
    if (peek_past_spaces() != '{') refuse("an object for each row of the array");
    RawRow row{.origin = fmt::format("{}:{} (row {})", file_.path().string(), line_, rows_)};
    read_object(row);
    return row;
  }

 private:
  [[noreturn]] void refuse(std::string_view expected) {
    throw InputError("{}:{}: expected {}{}", file_.path().string(), line_, expected,
                     peek() ? "; give one JSON array of objects, or JSON Lines"
                            : ", but the file ends; it may be truncated");
  }

  std::optional<char> peek() {
    while (cursor_ == block_.size()) {
      block_.clear();
      cursor_ = 0;
      if (!file_.append_block(block_)) return std::nullopt;
    }
    return block_[cursor_];
  }

  // Only after a peek that found something.
  char take() {
    if (block_[cursor_] == '\n') ++line_;
    return block_[cursor_++];
  }

  std::optional<char> peek_past_spaces() {
    while (json_spaces.find(peek().value_or('.')) != std::string_view::npos) take();
    return peek();
  }

  void read_object(RawRow& row) {
    int64_t depth = 0;
    bool in_string = false;
    bool escaped = false;
    do {
      if (!peek()) refuse("the rest of a row");
      const char letter = row.json.append(1, take()).back();
      if (letter == '"' && !escaped) in_string = !in_string;
      escaped = in_string && !escaped && letter == '\\';
      if (!in_string && letter == '{') ++depth;
      if (!in_string && letter == '}') --depth;
      if (std::ssize(row.json) > max_text_bytes) {
        throw InputError("{}: the row is over the limit of {}; split it", row.origin,
                         format_bytes(max_text_bytes));
      }
    } while (depth > 0);
  }

  TextFile file_;
  std::string block_;
  size_t cursor_ = 0;
  int64_t line_ = 1;
  int64_t rows_ = 0;
  bool has_ended_ = false;
};

}  // namespace

std::unique_ptr<RowStream> open_json_rows(const Path& path) {
  if (auto array = std::make_unique<JsonArray>(open_text(path)); array->is_array()) return array;
  return std::make_unique<JsonLines>(open_text(path));
}

}  // namespace zrun
