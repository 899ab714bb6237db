#include "data/files/row_stream.h"

#include "core/json.h"
#include "core/text.h"
#include "data/columns.h"
#include "data/files/arrow_module.h"
#include "data/files/contents.h"

namespace zrun {
namespace {

std::string_view leading_non_finite(std::string_view json) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (json.starts_with(word)) return word;
  }
  return {};
}

// Python writes NaN, Infinity and -Infinity, which JSON lacks. They become null in a column that `source`
// does not use. So does a NaN that pandas wrote for a missing value: a whole column's, or that of a message's
// key. Anywhere else, null would change what is trained, so they are an InputError.
void replace_non_finite(RawRow& row, const DatasetSource& source) {
  if (row.json.find("NaN") == std::string::npos && row.json.find("Infinity") == std::string::npos) return;
  std::string standard;
  std::string open_brackets;
  std::string_view last_string;
  std::string column;
  bool is_used = false;
  for (std::string_view rest = row.json; !rest.empty();) {
    if (const std::string_view word = leading_non_finite(rest); !word.empty()) {
      const bool is_missing_value = word == "NaN" && (open_brackets == "{" || open_brackets == "{[{");
      if (is_used && !is_missing_value) {
        throw InputError("{}: {} holds {}, which cannot be trained; write a finite number, a string or null",
                         row.origin, in_quotes(column), word);
      }
      standard += "null";
      rest.remove_prefix(word.size());
      continue;
    }
    const char letter = rest.front();
    if (letter == '"') last_string = rest.substr(0, closing_quote(rest, 0) + 1);
    if (letter == '{' || letter == '[') open_brackets += letter;
    if ((letter == '}' || letter == ']') && !open_brackets.empty()) open_brackets.pop_back();
    if (letter == ':' && open_brackets == "{") {
      // The row's parser reports a key that is invalid.
      const Json key = Json::parse(std::exchange(last_string, {}), nullptr, false);
      column = key.is_string() ? key.get<std::string>() : "";
      is_used = uses_column(source, column);
    }
    const size_t bytes = letter == '"' ? last_string.size() : 1;
    standard += rest.substr(0, bytes);
    rest.remove_prefix(bytes);
  }
  row.json = std::move(standard);
}

class StandardJsonRows final : public RowStream {
 public:
  StandardJsonRows(const DatasetSource& source, std::unique_ptr<RowStream> rows)
      : source_(source), rows_(std::move(rows)) {}
  double share_read() const override { return rows_->share_read(); }
  int64_t count_rows() override { return rows_->count_rows(); }

  std::optional<RawRow> next() override {
    std::optional<RawRow> row = rows_->next();
    if (row) replace_non_finite(*row, source_);
    return row;
  }

 private:
  const DatasetSource& source_;
  std::unique_ptr<RowStream> rows_;
};

std::unique_ptr<RowStream> open_columnar(const DatasetSource& source, const Path& path, FileFormat format) {
  return arrow_module(path, format == FileFormat::parquet ? "Parquet" : "Arrow files")
      .open_columnar(path, format, [&](std::string_view name) { return uses_column(source, name); });
}

}  // namespace

std::unique_ptr<RowStream> open_rows(const DatasetSource& source, const Path& path) {
  const FileFormat format = format_of(source, path);
  require_contents(source, path, format);
  if (format == FileFormat::csv) return open_csv_rows(source, path);
  return std::make_unique<StandardJsonRows>(
      source, format == FileFormat::json ? open_json_rows(path) : open_columnar(source, path, format));
}

}  // namespace zrun
