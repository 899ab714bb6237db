#include "data/files/row_stream.h"

#include "data/columns.h"
#include "data/files/arrow_module.h"
#include "data/files/contents.h"
#include "data/files/csv_rows.h"
#include "data/files/json_rows.h"
#include "data/files/non_finite.h"
#include "data/text_stream.h"

namespace zrun {
namespace {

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
  const ColumnOptions options{.is_used = [&](std::string_view name) { return uses_column(source, name); },
                              .max_row_bytes = max_text_bytes};
  return format == FileFormat::parquet ? arrow_module(path, "Parquet").open_parquet(path, options)
                                       : arrow_module(path, "Arrow files").open_arrow(path, options);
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
