#include "data/files/parquet/reading.h"

#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/file_reader.h>
#include <sys/mman.h>

#include <numeric>
#include <utility>

namespace zrun {
namespace {

// The rows of a file that Arrow reads as record batches, which hold the used columns only.
class BatchRows : public RowStream {
 public:
  std::optional<RawRow> next() override {
    return reading(path_, format_, [&]() -> std::optional<RawRow> {
      while (next_in_batch_ == rows_in_batch_) {
        if (!load_batch()) return std::nullopt;
      }
      std::string origin = fmt::format("{} (row {})", path_.string(), ++rows_read_);
      std::string json = row_as_json(columns_, next_in_batch_++, origin);
      return RawRow{std::move(json), std::move(origin)};
    });
  }

  double share_read() const override {
    return static_cast<double>(rows_read_) / static_cast<double>(std::max<int64_t>(rows_, 1));
  }
  int64_t count_rows() override { return rows_; }

 protected:
  BatchRows(Path path, std::string_view format) : path_(std::move(path)), format_(format) {}

  // Null at the end.
  virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;

  // Returns the indices of the columns that the dataset uses.
  const std::vector<int>& choose_columns(const arrow::Schema& schema, const ColumnFilter& is_used) {
    for (const std::string& name : schema.field_names()) {
      if (is_used(name)) {
        if (schema.GetAllFieldIndices(name).size() > 1) {
          throw InputError("{} has several columns named '{}'; keep one", path_.string(), name);
        }
        used_.push_back(static_cast<int>(columns_.size()));
      }
      columns_.push_back({.name = name});
    }
    return used_;
  }

  void set_row_count(int64_t rows) { rows_ = rows; }

 private:
  bool load_batch() {
    for (ArrowColumn& column : columns_) column.values.reset();
    const std::shared_ptr<arrow::RecordBatch> batch = next_batch();
    if (!batch) return false;
    require_ok(batch->Validate());
    for (int index = 0; index < std::ssize(used_); ++index) {
      require_ok(batch->column(index)->ValidateFull());
      columns_[used_[index]].values = batch->column(index);
    }
    rows_in_batch_ = batch->num_rows();
    next_in_batch_ = 0;
    return true;
  }

  Path path_;
  std::string_view format_;
  std::vector<ArrowColumn> columns_;
  std::vector<int> used_;
  int64_t rows_in_batch_ = 0;
  int64_t next_in_batch_ = 0;
  int64_t rows_ = 0;
  int64_t rows_read_ = 0;
};

class ParquetRows final : public BatchRows {
 public:
  static constexpr std::string_view format = "Parquet";

  ParquetRows(const Path& path, const ColumnFilter& is_used) : BatchRows(path, format) {
    constexpr int64_t rows_at_once = 128;
    // Without these, a whole group of rows is read at once, and that may be the whole file.
    parquet::ReaderProperties input;
    input.enable_buffered_stream();
    input.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties decoding;
    decoding.set_pre_buffer(false);
    decoding.set_batch_size(rows_at_once);
    decoding.set_arrow_extensions_enabled(true);
    parquet::arrow::FileReaderBuilder builder;
    require_ok(builder.OpenFile(path, false, input));
    file_ = value_of(builder.properties(decoding)->Build());
    set_row_count(file_->parquet_reader()->metadata()->num_rows());

    std::shared_ptr<arrow::Schema> schema;
    require_ok(file_->GetSchema(&schema));
    std::vector<int> leaves;
    for (const int column : choose_columns(*schema, is_used)) {
      collect_leaves(file_->manifest().schema_fields.at(column), leaves);
    }
    std::vector<int> groups(file_->num_row_groups());
    std::iota(groups.begin(), groups.end(), 0);
    batches_ = value_of(file_->GetRecordBatchReader(groups, leaves));
  }

 private:
  static void collect_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
    if (field.is_leaf()) leaves.push_back(field.column_index);
    for (const parquet::arrow::SchemaField& child : field.children) collect_leaves(child, leaves);
  }

  std::shared_ptr<arrow::RecordBatch> next_batch() override { return value_of(batches_->Next()); }

  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
};

// The writer chose the size of a batch, and it may be the whole file. So the file is mapped rather than read.
class ArrowRows final : public BatchRows {
 public:
  static constexpr std::string_view format = "Arrow data";

  ArrowRows(const Path& path, const ColumnFilter& is_used)
      : BatchRows(path, format),
        file_(value_of(arrow::io::MemoryMappedFile::Open(path, arrow::io::FileMode::READ))),
        size_(value_of(file_->GetSize())) {
    constexpr std::string_view file_signature = "ARROW1";
    start_ = value_of(file_->ReadAt(0, file_signature.size()));
    arrow::ipc::IpcReadOptions decoding;
    decoding.use_threads = false;
    decoding.ensure_alignment = arrow::ipc::Alignment::kDataTypeSpecificAlignment;
    if (start_->ToString() == file_signature) {
      const auto open = [&] { return value_of(arrow::ipc::RecordBatchFileReader::Open(file_, decoding)); };
      decoding.included_fields = choose_columns(*open()->schema(), is_used);
      indexed_ = open();
      set_row_count(value_of(indexed_->CountRows()));
    } else {
      decoding.included_fields = choose_columns(*open_stream(decoding)->schema(), is_used);
      set_row_count(count_streamed_rows(decoding));
      stream_ = open_stream(decoding);
    }
  }

  std::optional<RawRow> next() override {
    std::optional<RawRow> row = BatchRows::next();
    if (row) release_pages_after(std::ssize(row->json));
    return row;
  }

 private:
  std::shared_ptr<arrow::RecordBatchReader> open_stream(const arrow::ipc::IpcReadOptions& decoding) {
    require_ok(file_->Seek(0));
    return value_of(arrow::ipc::RecordBatchStreamReader::Open(file_, decoding));
  }

  // Arrow takes a stream that is cut between two batches for a whole one, and stops at the end of the first
  // of several.
  int64_t count_streamed_rows(const arrow::ipc::IpcReadOptions& decoding) {
    const std::shared_ptr<arrow::RecordBatchReader> stream = open_stream(decoding);
    int64_t rows = 0;
    int64_t batches_end = value_of(file_->Tell());
    while (const std::shared_ptr<arrow::RecordBatch> batch = value_of(stream->Next())) {
      rows += batch->num_rows();
      const int64_t end = value_of(file_->Tell());
      release_pages_after(end - std::exchange(batches_end, end));
    }
    constexpr int64_t end_marker_bytes = 8;
    if (size_ == batches_end) throw std::runtime_error("the stream has no end marker");
    if (size_ - batches_end > end_marker_bytes) throw std::runtime_error("more data follows the last batch");
    return rows;
  }

  std::shared_ptr<arrow::RecordBatch> next_batch() override {
    if (stream_) return value_of(stream_->Next());
    if (next_index_ == indexed_->num_record_batches()) return nullptr;
    return value_of(indexed_->ReadRecordBatch(next_index_++));
  }

  // Mapped pages would count as the process's memory until the end. Any that is needed again comes back.
  void release_pages_after(int64_t bytes) {
    unreleased_bytes_ += bytes;
    if (unreleased_bytes_ < 16 * mebi) return;
    unreleased_bytes_ = 0;
    ::madvise(const_cast<uint8_t*>(start_->data()), size_, MADV_DONTNEED);
  }

  std::shared_ptr<arrow::io::MemoryMappedFile> file_;
  int64_t size_;
  std::shared_ptr<arrow::Buffer> start_;  // The start of the memory mapping.
  std::shared_ptr<arrow::RecordBatchReader> stream_;
  std::shared_ptr<arrow::ipc::RecordBatchFileReader> indexed_;
  int next_index_ = 0;
  int64_t unreleased_bytes_ = 0;
};

}  // namespace

std::unique_ptr<RowStream> open_columnar_rows(const Path& path, FileFormat format,
                                              const ColumnFilter& is_used) {
  if (format == FileFormat::parquet) {
    return reading(path, ParquetRows::format, [&] { return std::make_unique<ParquetRows>(path, is_used); });
  }
  return reading(path, ArrowRows::format, [&] { return std::make_unique<ArrowRows>(path, is_used); });
}

}  // namespace zrun
