#include "data/files/row_stream.h"

#include <set>

#include "core/json.h"
#include "core/text.h"
#include "data/columns.h"
#include "data/files/arrow_module.h"
#include "data/files/contents.h"
#include "data/files/file_name.h"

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

// The records of a CSV file, one at a time, with their lines.
class CsvRecords {
 public:
  // A line end inside a cell is part of its text.
  explicit CsvRecords(const Path& path)
      : arrow_(arrow_module(path, "CSV")), file_(open_text(path, LineEnds::as_written)) {}

  // The next record as `separator` would split it. Nothing at the end of the file.
  std::optional<CsvRecord> peek(char separator) {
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
        throw InputError(
            "{}: the row is over the limit of {}; close its open quote if it has one, or split it", origin(),
            format_bytes(max_text_bytes));
      }
    }
  }

  // Moves past the record that peek() gave.
  void skip(const CsvRecord& record) {
    const std::string_view text = std::string_view(buffer_).substr(cursor_, record.bytes);
    line_ += std::ranges::count(text, '\n');
    for (size_t at = text.find('\r'); at != std::string_view::npos; at = text.find('\r', at + 1)) {
      if (!text.substr(at).starts_with("\r\n")) ++line_;
    }
    cursor_ += record.bytes;
    last_record_bytes_ = record.bytes;
  }

  // Throws an InputError if the quotes of the record that peek() gave are not those of CSV. Arrow, like
  // pandas, drops the quotes of `"Stop," he said`, and lets an open quote swallow the later rows.
  void require_valid(const CsvRecord& record) const {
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

  // The next record's first line, cut to a few kilobytes.
  std::string_view first_line() {
    const std::string_view text = unread(first_window_bytes);
    return text.substr(0, text.find_first_of("\r\n"));
  }

  // The next record's file and line.
  std::string origin() const { return fmt::format("{}:{}", file_.path().string(), line_); }
  const TextFile& file() const { return file_; }

 private:
  // Gives fewer bytes only at the end of the file.
  std::string_view unread(size_t bytes) {
    while (buffer_.size() - cursor_ < bytes && !has_ended_) {
      buffer_.erase(0, std::exchange(cursor_, 0));
      has_ended_ = !file_.append_block(buffer_);
      if (has_ended_) buffer_ += '\n';  // So the last record ends like any other.
    }
    return std::string_view(buffer_).substr(cursor_, bytes);
  }

  const ArrowModule& arrow_;
  TextFile file_;
  std::string buffer_;
  size_t cursor_ = 0;
  size_t last_record_bytes_ = 0;
  int64_t line_ = 1;
  bool has_ended_ = false;
};

bool is_blank(const CsvRecord::Cell& cell) { return (cell.is_quoted ? cell.text : trim(cell.text)).empty(); }

// Takes JSON, and what Python prints for a list or for a NumPy array, which has no commas.
std::string list_as_json(std::string_view cell, std::string_view column, const std::string& origin) {
  std::string json = to_lower_ascii(cell);
  if (json.find(',') == std::string::npos) {
    json.clear();
    for (size_t start = 0, end = 0; start != std::string_view::npos;
         start = cell.find_first_not_of(" \r\n", end)) {
      end = cell.find_first_of(" \r\n", start);
      if (json.size() > 1 && cell[start] != ']') json += ',';
      json += to_lower_ascii(cell.substr(start, end - start));
    }
  }
  if (Json::accept(json)) return json;
  if (cell.find("...") != std::string_view::npos) {
    throw InputError("{}: {} was shortened with '...' when the file was written; save the rows as Parquet",
                     origin, in_quotes(column));
  }
  throw InputError("{}: {} must be a list such as [1, 2, 3], not {}", origin, in_quotes(column),
                   in_quotes(cell));
}

class CsvRows final : public RowStream {
 public:
  CsvRows(const DatasetSource& source, const Path& path) : source_(source), records_(path) {
    choose_separator(FileName(path).extension == ".tsv" ? "\t,;|" : ",;\t|");
    if (const std::optional<CsvRecord> header = peek_past_blank_records()) {
      read_header(*header);
      records_.skip(*header);
    }
  }

  double share_read() const override { return share_of(records_.file()); }

  std::optional<RawRow> next() override {
    std::optional<CsvRecord> record = peek_past_blank_records();
    for (; record && repeats_header(*record); record = peek_past_blank_records()) records_.skip(*record);
    if (!record) return std::nullopt;
    RawRow row{.json = "{", .origin = records_.origin()};
    if (has_spaces_after_separators_) remove_spaces(*record, row.origin);
    require_width(*record, row.origin);
    for (size_t index = 0; index < std::min(columns_.size(), record->cells.size()); ++index) {
      const Column& column = columns_[index];
      const std::string& text = record->cells[index].text;
      if (column.is_unnamed && text.empty()) continue;
      if (row.json.size() > 1) row.json += ',';
      row.json.append(column.key).append(":").append(value_as_json(column, text, row.origin));
    }
    row.json += '}';
    records_.skip(*record);
    return row;
  }

 private:
  struct Column {
    std::string name;
    std::string key;  // The name as JSON.
    bool is_used = false;
    bool is_unnamed = false;
  };

  // People type headers with capitals and stray spaces.
  std::string column_name(const std::string& written) const {
    std::string trimmed(trim(written));
    for (const std::string& name : {to_lower_ascii(trimmed), trimmed, written}) {
      if (uses_column(source_, name)) return name;
    }
    return trimmed;
  }

  // Chooses the separator that splits the header into the most columns, at least one of which the dataset
  // uses. As in Excel, a first line such as "sep=;" can also set it.
  void choose_separator(std::string_view candidates) {
    separator_ = candidates.front();
    const auto is_empty = [&](std::string_view line) {
      return line.find_first_not_of(std::string(candidates) + ' ') == std::string_view::npos;
    };
    while (is_empty(records_.first_line())) {
      const std::optional<CsvRecord> blank = records_.peek(separator_);
      if (!blank) return;
      records_.skip(*blank);
    }
    if (const std::string line(records_.first_line()); line.starts_with("sep=") && line.size() == 5) {
      if (const std::optional<CsvRecord> hint = records_.peek(separator_)) records_.skip(*hint);
      separator_ = line.back();
      return;
    }
    size_t most_cells = 0;
    for (const char candidate : candidates) {
      const std::optional<CsvRecord> header = records_.peek(candidate);
      if (!header || header->cells.size() <= most_cells) continue;
      if (std::ranges::none_of(columns_of(*header), &Column::is_used)) continue;
      separator_ = candidate;
      most_cells = header->cells.size();
    }
    if (most_cells > 0) return;
    throw InputError(
        "{}: the first row, {}, names no column that the dataset reads; check the dataset's 'type' and {}, "
        "and that the file starts with the names of its columns, with no title above them",
        records_.origin(), in_quotes(records_.first_line()),
        source_.type == RowType::chat ? "'field_messages'" : "'field'");
  }

  std::optional<CsvRecord> peek_past_blank_records() {
    while (std::optional<CsvRecord> record = records_.peek(separator_)) {
      records_.require_valid(*record);
      if (!std::ranges::all_of(record->cells, is_blank)) return record;
      records_.skip(*record);
    }
    return std::nullopt;
  }

  // A column without a name or with a repeated one is named as pandas names it: "Unnamed: 0", "text.1".
  std::vector<Column> columns_of(const CsvRecord& header) const {
    std::set<std::string> written;
    for (const CsvRecord::Cell& cell : header.cells) written.insert(cell.text);
    std::map<std::string, int> repeats;
    std::vector<Column> columns;
    for (const CsvRecord::Cell& cell : header.cells) {
      std::string base = is_blank(cell) ? fmt::format("Unnamed: {}", columns.size()) : column_name(cell.text);
      if (base != cell.text && written.contains(base)) base = cell.text;
      std::string name = base;
      for (int& count = repeats[base]; count++ > 0;) {
        name = fmt::format("{}.{}", base, count - 1);
        if (!written.contains(name)) break;
      }
      columns.push_back({name, Json(name).dump(), uses_column(source_, name), is_blank(cell)});
    }
    return columns;
  }

  // Tables that were joined with cat each have one. With a single column, it could be a row.
  bool repeats_header(const CsvRecord& record) const {
    return header_.size() > 1 && std::ranges::equal(record.cells, header_, {}, &CsvRecord::Cell::text);
  }

  void read_header(const CsvRecord& header) {
    for (const CsvRecord::Cell& cell : header.cells) header_.push_back(cell.text);
    columns_ = columns_of(header);
    for (size_t index = 0; index < columns_.size(); ++index) {
      if (columns_[index].is_used) fewest_cells_ = index + 1;
    }
    const auto follows_space = [](const auto& cell) { return !cell.is_quoted && cell.text.starts_with(' '); };
    has_spaces_after_separators_ = columns_.size() > 1 && !columns_[1].is_unnamed &&
                                   std::ranges::all_of(header.cells | std::views::drop(1), follows_space);
  }

  void remove_spaces(CsvRecord& record, const std::string& origin) const {
    for (CsvRecord::Cell& cell : record.cells | std::views::drop(1)) {
      if (cell.is_quoted || !cell.text.starts_with(' ')) continue;
      cell.text.erase(0, 1);
      if (!cell.text.starts_with('"')) continue;
      throw InputError("{}: a space stands before a cell's opening quote; remove the spaces after each {:?}",
                       origin, separator_);
    }
  }

  // Spreadsheets add and omit empty cells at the end of a row.
  void require_width(const CsvRecord& record, const std::string& origin) const {
    if (record.cells.size() >= fewest_cells_ &&
        std::ranges::all_of(record.cells | std::views::drop(columns_.size()), is_blank)) {
      return;
    }
    throw InputError("{}: the row has {} but the header has {}; {}", origin,
                     format_count(std::ssize(record.cells), "cell"), columns_.size(),
                     record.cells.size() > columns_.size()
                         ? fmt::format("put quotes around a cell that holds {:?}", separator_)
                         : "unless the file is truncated, add the missing cells, or put quotes around a cell "
                           "that holds a line break");
  }

  std::string value_as_json(const Column& column, const std::string& text, const std::string& origin) const {
    if (!column.is_used) return "null";
    const std::string name = to_lower_ascii(column.name);
    if (text.empty()) {
      // CSV cannot tell an empty text from a missing one, and a row needs these.
      const bool is_needed = source_.type == RowType::completion || name == "instruction" || name == "output";
      return is_needed ? R"("")" : "null";
    }
    if (source_.type == RowType::tokenized && trim(text).starts_with('[')) {
      return list_as_json(trim(text), column.name, origin);
    }
    const bool holds_json = source_.type == RowType::chat ? !name.starts_with("system") : name == "history";
    if (holds_json && (text.starts_with("[{'") || text.starts_with("[['") || text.starts_with("[array("))) {
      throw InputError(
          "{}: {} is written as Python prints it, which is not JSON; write its cells with json.dumps, or "
          "save the rows as JSON Lines",
          origin, in_quotes(column.name));
    }
    return Json(text).dump();
  }

  const DatasetSource& source_;
  CsvRecords records_;
  char separator_ = ',';
  bool has_spaces_after_separators_ = false;
  std::vector<std::string> header_;
  std::vector<Column> columns_;
  size_t fewest_cells_ = 0;  // Up to the last used column.
};

}  // namespace

std::unique_ptr<RowStream> open_csv_rows(const DatasetSource& source, const Path& path) {
  return std::make_unique<CsvRows>(source, path);
}

}  // namespace zrun
