#include "data/files/csv_records.h"

#include "core/text.h"
#include "data/files/contents.h"
#include "data/text_stream.h"

namespace zrun {
namespace {

constexpr size_t first_window_bytes = 4 * kibi;

// Takes a cell off the front of its record. False if the record does not spell it as CSV does.
bool take_cell(std::string_view& record, const CsvRecord::Cell& cell) {
  const auto take = [&](std::string_view part) {
    if (!record.starts_with(part)) return false;
    record.remove_prefix(part.size());
    return true;
  };
  if (!cell.is_quoted) return take(cell.text);
  std::string_view text = cell.text;
  for (size_t quote = text.find('"'); quote != std::string_view::npos; quote = text.find('"')) {
    if (!take("\"") || !take(text.substr(0, quote + 1))) return false;
    text.remove_prefix(quote + 1);
  }
  return take("\"") && take(text) && take("\"");
}

}  // namespace

// A line end inside a cell is part of its text.
CsvRecords::CsvRecords(const Path& path)
    : arrow_(arrow_module(path, "CSV")), file_(open_text(path, LineEnds::as_written)) {}

std::optional<CsvRecord> CsvRecords::peek(char separator) {
  for (size_t window = first_window_bytes + (2 * last_record_bytes_);; window *= 2) {
    window = std::min<size_t>(window, max_text_bytes + 1);
    const std::string_view text = unread(window);
    if (text.empty()) return std::nullopt;
    CsvRecord record = arrow_.parse_csv_record(text, separator);
    if (record.cells.empty()) {
      throw InputError(
          "{}: the row has more cells than the limit of {}; remove the columns that are not used", origin(),
          format_count(max_csv_columns));
    }
    if (record.bytes < window) return record;
    if (window > max_text_bytes) {
      throw InputError("{}: the row is over the limit of {}; close its open quote if it has one, or split it",
                       origin(), format_bytes(max_text_bytes));
    }
  }
}

void CsvRecords::skip(const CsvRecord& record) {
  const std::string_view text = std::string_view(buffer_).substr(cursor_, record.bytes);
  line_ += std::ranges::count(text, '\n');
  for (size_t at = text.find('\r'); at != std::string_view::npos; at = text.find('\r', at + 1)) {
    if (!text.substr(at).starts_with("\r\n")) ++line_;
  }
  cursor_ += record.bytes;
  last_record_bytes_ = record.bytes;
}

// Arrow, like pandas, drops the quotes of `"Stop," he said`, and lets an open quote swallow the later rows.
void CsvRecords::require_valid(const CsvRecord& record) const {
  std::string_view rest = std::string_view(buffer_).substr(cursor_, record.bytes);
  for (const CsvRecord::Cell& cell : record.cells) {
    if (const std::string_view start = rest; !take_cell(rest, cell)) {
      throw InputError(
          "{}: the cell {} starts with a quote but does not end with it; unless the file is truncated, put "
          "quotes around the whole cell and double those inside it",
          origin(), in_quotes(start.substr(0, start.find_first_of("\r\n"))));
    }
    rest.remove_prefix(std::min<size_t>(1, rest.size()));
  }
}

std::string_view CsvRecords::first_line() {
  const std::string_view text = unread(first_window_bytes);
  return text.substr(0, text.find_first_of("\r\n"));
}

std::string CsvRecords::origin() const { return fmt::format("{}:{}", file_.path().string(), line_); }

std::string_view CsvRecords::unread(size_t bytes) {
  while (buffer_.size() - cursor_ < bytes && !has_ended_) {
    buffer_.erase(0, std::exchange(cursor_, 0));
    has_ended_ = !file_.append_block(buffer_);
    if (has_ended_) buffer_ += '\n';  // So the last record ends like any other.
  }
  return std::string_view(buffer_).substr(cursor_, bytes);
}

}  // namespace zrun
